"""Cell Ranger's h5 files, and the split of its matrices into modalities."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd

from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.tables import GroupTable
from cellpipes._formats.contract import LazyMatrix, Modality
from cellpipes._formats.tables import Table, TableRows
from cellpipes._matrix.views import take_columns
from cellpipes._types import Array

# By `_letters`. Other feature types keep their own names.
_MODALITY_OF_TYPE = {"geneexpression": "rna", "peaks": "atac", "antibodycapture": "prot"}
# How Cell Ranger's other types end.
_OTHER_TYPES = ("Capture", "Custom", "Motifs")
# The var columns have the names that scanpy gives them.
_VAR_COLUMNS = {"id": "gene_ids", "feature_type": "feature_types"}
_OBS_COLUMNS = ("filtered_barcodes",)


def read(container: Container) -> dict[str, Modality] | None:
    """Return the modalities, or None if the file is not from Cell Ranger."""
    with container.root() as root:
        if nodes.is_group(nodes.child(root, "matrix")) and "matrix/features" in root:
            return _by_feature_type(container, root)
        return _by_genome(container, root) or None


def _by_feature_type(container: Container, root: nodes.Group) -> dict[str, Modality]:
    """Read the layout of Cell Ranger 3 and later."""
    features = root["matrix/features"]
    members = [key for key in features if key not in ("name", "_all_tag_keys")]
    members.sort(key=lambda key: (key != "id", key != "feature_type"))
    columns = {_VAR_COLUMNS.get(key, key): key for key in members if not nodes.is_group(features[key])}
    if "gene_id" in columns:  # Its features are probes, several to a gene.
        columns |= {"gene_ids": "gene_id", "probe_ids": "id"}
    var = GroupTable(container, "matrix/features", "name", columns)
    obs = GroupTable(container, "matrix", "barcodes", {k: k for k in _OBS_COLUMNS if k in root["matrix"]})
    return split_by_type(_in_group(container, "matrix", container.name, obs, var))


def _by_genome(container: Container, root: nodes.Group) -> dict[str, Modality]:
    """Read the layout of Cell Ranger 2, which has a group for each genome."""
    genomes = [key for key in root if nodes.is_group(root[key]) and {"barcodes", "genes"} <= set(root[key])]
    return {
        genome if len(genomes) > 1 else "rna": _in_group(
            container,
            genome,
            f"{container.name}:{genome}",
            GroupTable(container, genome, "barcodes", {}),
            GroupTable(container, genome, "gene_names", {"gene_ids": "genes"}),
        )
        for genome in genomes
    }


def _in_group(container: Container, path: str, name: str, obs: Table, var: Table) -> Modality:
    open_whole = cache(partial(container.matrix, path, tenx=True))
    whole = LazyMatrix(open_whole, partial(container.describe, path, tenx=True))
    return Modality(obs, var, {"X": whole}, name=name)


def split_by_type(whole: Modality) -> dict[str, Modality]:
    """Return a modality for each feature type. They share their matrices."""
    var = whole.open_var()
    assert var is not None
    types = var.column("feature_types") if "feature_types" in var.columns else pd.Series([], dtype=object)
    codes, found = pd.factorize(types)
    names = _modality_names([str(kind) for kind in found], np.bincount(codes[codes >= 0]))
    if len(set(names)) == 1:
        return {names[0]: whole}
    modalities: dict[str, Modality] = {}
    for key in dict.fromkeys(names):
        features = np.flatnonzero(np.isin(codes, [i for i, other in enumerate(names) if other == key]))
        matrices = {path: _some_columns(whole, path, features.astype(np.int32)) for path in whole.matrices}
        modalities[key] = replace(
            whole, var=TableRows(var, features), matrices=matrices, name=f"{whole.name}:{key}"
        )
    return modalities


def _some_columns(whole: Modality, path: str, features: Array) -> LazyMatrix:
    return LazyMatrix(
        lambda: take_columns(whole.open(path).matrix, features),
        lambda: whole.describe(path).of_columns(len(features)),
    )


def _modality_names(kinds: list[str], counts: Array) -> list[str]:
    """Return the modality of each spelling. A type with no name of ours takes its commonest spelling."""
    if not has_cell_ranger_type(kinds):
        return ["rna"]  # Another tool's third column, such as the biotype.
    names = {"": "rna", **_MODALITY_OF_TYPE}
    for i in np.argsort(-counts, kind="stable"):
        names.setdefault(_letters(kinds[i]), " ".join(kinds[i].split()))
    return [names[_letters(kind)] for kind in kinds]


def has_cell_ranger_type(kinds: Iterable[str]) -> bool:
    """Return whether any of these is a feature type of Cell Ranger's, unlike a biotype or a gene's name."""
    return any(
        _letters(kind) in _MODALITY_OF_TYPE
        or kind.endswith(_OTHER_TYPES)
        or _letters(kind).endswith("capture")
        for kind in set(kinds)
    )


def _letters(kind: str) -> str:
    """Return what stays of a feature type however it is capitalised and spaced."""
    return re.sub(r"[\W_]+", "", kind).casefold()
