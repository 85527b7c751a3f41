"""Folders that hold their matrix among other things: those of 10x Genomics, and SpatialData stores."""

import re

from cellpipes._errors import listing
from cellpipes._formats.anndata.stored import StoredAnnData
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.nodes import child, is_group
from cellpipes._formats.contract import NO_MODALITY, Dataset
from cellpipes._io.location import Location

# An h5 file or a Matrix Market folder. Downloads have the sample's name in front.
MATRIX_NAME = re.compile(
    r"(?P<sample>[^.].*?)??"
    r"(?:(?P<kind>filtered|raw)_(?:feature_bc_matrix|feature_cell_matrix|peak_bc_matrix|gene_bc_matrices_h5)"
    r"|cell_feature_matrix)(?:\.h5)?"
)
# Where the pipelines put matrices: below a run's folder, for `aggr` and `multi`, and for Visium HD.
_SUBFOLDER = re.compile(r"outs|count|per_sample_outs|binned_outputs|square_\d+um|segmented_outputs")


def read(source: Container | Location) -> Dataset | Location | None:
    """Return a store's table, or where a folder's filtered matrix is; None for anything else."""
    if isinstance(source, Container):
        return _read_table(source)
    found = _find_matrices(source) if source.is_dir() else {}
    filtered = [matrix for matrix, kind in found.items() if kind != "raw"]
    if len(filtered) > 1:
        raise _several(source.name, "matrices", [matrix.name for matrix in filtered])
    if found and not filtered:
        raise ValueError(
            f"{source.name} has no filtered matrix. A raw one lists empty droplets or spots too. To read it "
            f"all the same, open it by name: {listing(map(str, found), 10)}."
        )
    return filtered[0] if filtered else None


def _find_matrices(folder: Location) -> dict[Location, str | None]:
    """Return each matrix with its kind. One that is stored in both ways is given as the h5 file."""
    children = {each.basename: each for each in folder.children() if not each.basename.startswith(".")}
    found = {}
    for name, each in children.items():
        if match := MATRIX_NAME.fullmatch(name):
            found[children.get(f"{name}.h5", each)] = match["kind"]
        elif (_SUBFOLDER.fullmatch(name) or folder.basename == "per_sample_outs") and each.is_dir():
            found |= _find_matrices(each)
    return found


def _read_table(store: Container) -> Dataset | None:
    with store.root() as root:
        # Early versions of SpatialData have the group "table".
        groups = {key: child(root, key) for key in ("tables", "table")}
        paths = [
            f"{key}/{name}"
            for key, group in groups.items()
            if is_group(group)
            for name in sorted(group)
            if f"{key}/{name}/obs" in root
        ]
    if len(paths) > 1:
        raise _several(store.name, "tables", [f"{store.name}/{path}" for path in paths])
    if not paths:
        return None
    return Dataset(
        store.name, {NO_MODALITY: StoredAnnData(store, f"{paths[0]}/").modality()}, format="SpatialData"
    )


def _several(name: str, what: str, paths: list[str]) -> ValueError:
    return ValueError(
        f"{name} holds several {what}: {listing(paths, 10)}. Open one of them, or stack them with a list."
    )
