"""`Batches.to_anndata` and `Batches.write`: one pass, whose results go to an AnnData or to a file."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from anndata import AnnData
from anndata.io import write_elem
from anndata.utils import make_index_unique

from cellpipes._catalog.open import Address
from cellpipes._engine.ranks import SameCall
from cellpipes._errors import ConflictError, listing, warn
from cellpipes._feeds.selection import Selection
from cellpipes._formats.contract import NO_MODALITY
from cellpipes._formats.tables import as_names
from cellpipes._io.location import PathOrURL
from cellpipes._obs import results
from cellpipes._types import Array, Rows
from cellpipes._write import elements
from cellpipes._write.destination import check_destination, require_free, staged
from cellpipes._write.elements import Group
from cellpipes._write.request import Features, Request
from cellpipes._write.sinks import InMemory, InOrder, Sink, Spooled

# Takes a matrix's address, its number of rows, and the first of them.
OpenSink = Callable[[Address, int, Any], Sink]


class _Outcome(NamedTuple):
    # What each matrix's sink has made of it.
    matrices: dict[Address, Any]
    columns: dict[str, Any]
    # By modality.
    features: dict[str, Features]


def _run(request: Request, open_sink: OpenSink, rows: Mapping[str, Rows]) -> _Outcome:
    """Run the pipe. For a MuData, `rows` has each cell's row in every modality, or -1."""
    sinks: dict[Address, Sink] = {}
    forms: dict[str, str] = {}
    features: dict[str, Features] = {}
    pieces: dict[str, list[Array]] = {key: [] for key in request.columns.values()}
    visited = []
    with closing(request.once.batches([*request.keys.values(), *pieces])) as batches:
        for batch in batches:
            matrices = {key: batch.matrix(key) for key in dict.fromkeys(request.keys.values())}
            _require_same_forms(matrices, forms)
            if not features:
                widths = {key: matrix.shape[1] for key, matrix in matrices.items()}
                features = {
                    modality: request.features(modality, widths) for modality in rows or [NO_MODALITY]
                }
            for at, key in request.keys.items():
                own = rows.get(at.modality or NO_MODALITY)
                if at not in sinks:
                    n_rows = len(request.cells) if own is None else int(own.max()) + 1
                    sinks[at] = open_sink(at, n_rows, matrices[key])
                places = batch.positions if own is None else own[batch.positions]
                sinks[at].add(*_without_absent(key, places, matrices[key], request.schema.is_complete))
            for key, own_pieces in pieces.items():
                own_pieces.append(batch.column(key))
            if pieces:
                visited.append(batch.positions)
    order = np.argsort(np.concatenate(visited)) if pieces else None
    columns = {key: request.decoded(key, np.concatenate(own)[order]) for key, own in pieces.items()}
    named = {name: columns[key] for name, key in request.columns.items()}
    return _Outcome({at: sink.finish() for at, sink in sinks.items()}, named, features)


def _require_same_forms(matrices: Mapping[str, Any], forms: dict[str, str]) -> None:
    for key, matrix in matrices.items():
        layout = "sparse" if scipy.sparse.issparse(matrix) else "dense"
        form = f"{layout} {matrix.dtype} with {matrix.shape[1]} columns"
        if forms.setdefault(key, form) != form:
            raise ValueError(
                f"{key!r} is {forms[key]} in the first batch, and {form} in another. Make them alike."
            )


def _without_absent(key: str, places: Rows, matrix: Any, is_ours: bool) -> tuple[Rows, Any]:
    if (has := places >= 0).all():
        return places, matrix
    if not is_ours and abs(matrix[~has]).sum() > 0:
        raise ValueError(
            f"A .map() has given values in {key!r} to cells that lack that modality, and a MuData would "
            f"leave those out. To keep every cell, write X={key!r} to an .h5ad."
        )
    return places[has], matrix[has]


def to_anndata(request: Request) -> AnnData:
    request.drop_modality()
    matrices, columns, features = _run(request, lambda _, n_rows, first: InMemory(n_rows, first), {})
    var, varm, notes = features[NO_MODALITY]
    obs = results.to_anndata(request.cells, request.presence_columns() | notes | columns, None).obs
    adata = AnnData(matrices.pop(Address(NO_MODALITY, "X"), None), obs, var, varm=varm)
    for (_, path), matrix in matrices.items():
        kind, _, name = path.partition("/")
        getattr(adata, kind)[name] = matrix
    return adata


def write(request: Request, destination: PathOrURL, *, overwrite: bool) -> None:
    path = check_destination(destination, request.sources(), (".h5ad", ".h5mu", ".zarr"))
    suffix = path.suffix.lower()
    is_mudata = suffix == ".h5mu" or (suffix == ".zarr" and len(request.modalities) > 1)
    if not is_mudata:
        request.drop_modality()
    elif not request.modalities:
        raise ValueError(f"These results make one AnnData, with no modalities. Write {path.stem}.h5ad.")

    def describe() -> str:
        asked = str(path), request.cells.identity(), list(request.keys.items()), request.columns
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()

    # Where several ranks make this call, the file that one of them has finished serves the others.
    call = SameCall(describe)
    require_free(path, overwrite=overwrite, is_shared=call.has_peers)
    call.join()
    with (
        staged(path, overwrite=overwrite, is_shared=call.has_peers) as draft,
        elements.new_store(draft, is_mudata=is_mudata, is_zarr=suffix == ".zarr") as root,
        ExitStack() as scratch_files,
    ):

        def open_sink(at: Address, n_rows: int, first: Any) -> Sink:
            above, _, name = (f"mod/{at}" if at.modality else at.path).rpartition("/")
            parent = root[above] if above else root
            if request.once.is_in_order:
                return InOrder(parent, name, n_rows, first)
            return Spooled(parent, name, n_rows, first, draft.parent, scratch_files)

        (_write_mudata if is_mudata else _write_anndata)(request, root, open_sink)


def _write_anndata(request: Request, root: Group, open_sink: OpenSink) -> None:
    elements.start_anndata(root)
    _, columns, features = _run(request, open_sink, {})
    var, varm, notes = features[NO_MODALITY]
    added = request.presence_columns() | notes | columns
    _write_table(root, "obs", request.cells.barcodes(), _obs_columns(request.cells, "", added))
    _write_features(root, var, varm)


def _write_mudata(request: Request, root: Group, open_sink: OpenSink) -> None:
    """A modality holds only the cells that have it, and the columns that came from it."""
    cells, present = request.cells, {key: request.present(own) for key, own in request.modalities.items()}
    if n_lost := np.count_nonzero(~np.any(list(present.values()), axis=0)):
        raise ValueError(
            f"{n_lost:,} cells have none of {listing(present)}, and mudata would drop them and reorder the "
            "others. Leave them out with .subset() and cells.present, or write one X= to an .h5ad."
        )
    elements.start_mudata(root, list(present), 0)
    for key in present:
        elements.start_anndata(root["mod"].create_group(key))
    rows = {key: np.where(mask, np.cumsum(mask) - 1, -1) for key, mask in present.items()}
    features = _run(request, open_sink, rows).features
    barcodes = pd.Index(as_names(cells.barcodes()), dtype=object)
    if barcodes.has_duplicates:
        warn("Barcodes repeat, and a MuData pairs cells by them, so repeats now end in -1, -2 and so on.")
        barcodes = make_index_unique(barcodes)
    _write_table(root, "obs", barcodes, _obs_columns(cells, "", {}))
    for key, (var, varm, notes) in features.items():
        group, has = root["mod"][key], present[key]
        columns = ((name, values[has]) for name, values in _obs_columns(cells, f"{key}:", notes))
        _write_table(group, "obs", barcodes[has], columns)
        _write_features(group, var, varm)
    names, var_rows = elements.feature_maps({key: own.var.index for key, own in features.items()}, 0)
    _write_table(root, "var", names, ())
    elements.write_maps(root, rows, var_rows)


def _obs_columns(cells: Selection, prefix: str, added: Mapping[str, Any]) -> Iterator[tuple[str, pd.Series]]:
    """Yield the cells' columns that begin with `prefix`, less that, reading one at a time. Then `added`."""
    stored = [*(cells.catalog.obs_names() if cells.catalog else ()), *cells.assigned]
    names = list(
        dict.fromkeys([*(name.removeprefix(prefix) for name in stored if name.startswith(prefix)), *added])
    )
    for new, name in zip(results.writable_names(names), names, strict=True):
        with suppress(ConflictError):  # `cells.obs` lacks such a column too.
            values = pd.Series(added[name]) if name in added else cells.values(prefix + name).series
            yield new, pd.Series(results.writable(values))


def _write_features(group: Group, var: pd.DataFrame, varm: Mapping[str, Array]) -> None:
    _write_table(group, "var", var.index, var.items())
    for name, values in varm.items():
        write_elem(group["varm"], name, values)


def _write_table(group: Group, name: str, index: pd.Index, columns: elements.NamedColumns) -> None:
    if refused := elements.write_table(group, name, index, columns):
        warn(f"A file cannot name the {name} columns {listing(refused)}, so they are left out.")
