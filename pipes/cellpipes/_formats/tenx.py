"""Cell Ranger's h5 files, and the split of its matrices into modalities."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from cellpipes._formats import nodes
from cellpipes._formats.container import Container
from cellpipes._formats.dataset import Dataset, Element, Modality, check_shape
from cellpipes._formats.roots import open_matrix
from cellpipes._formats.stored_tables import GroupTable
from cellpipes._formats.tables import Table, TableRows
from cellpipes._matrix.matrix import Matrix
from cellpipes._matrix.views import take_columns
from cellpipes._types import Array

# By `_letters`. Other feature types keep their own names.
MODALITY_OF_TYPE = {"geneexpression": "rna", "peaks": "atac", "antibodycapture": "prot"}
# How Cell Ranger's other types end.
OTHER_TYPES = ("Capture", "Custom", "Motifs")
# The var columns have the names that scanpy gives them.
VAR_COLUMNS = {"id": "gene_ids", "feature_type": "feature_types"}
OBS_COLUMNS = ("filtered_barcodes",)


class TenxModality(Modality):
    """The `features` of a matrix that holds every type, or all of them for None."""

    def __init__(
        self, name: str, obs: Table, var: Table, matrix: Callable[[], Matrix], features: Array | None = None
    ) -> None:
        self.name, self.obs = name, obs
        self._var, self._matrix, self._features = var, matrix, features

    def elements(self) -> list[str]:
        return ["X"]

    def opened(self) -> AbstractContextManager[object]:
        return self.obs.opened()

    def _open(self, path: str) -> Element:
        whole = Element(self._matrix(), self._var)
        if self._features is None:
            return whole
        check_shape(whole, self.obs)
        return Element(take_columns(whole.matrix, self._features), TableRows(self._var, self._features))


def _letters(kind: str) -> str:
    """Return what stays of a feature type however it is capitalised and spaced."""
    return re.sub(r"[\W_]+", "", kind).casefold()


def has_cell_ranger_type(kinds: Iterable[str]) -> bool:
    """Tell whether any of these is a feature type of Cell Ranger's, unlike a biotype or a gene's name."""
    return any(
        _letters(kind) in MODALITY_OF_TYPE or kind.endswith(OTHER_TYPES) or _letters(kind).endswith("capture")
        for kind in set(kinds)
    )


def _modality_names(kinds: list[str], counts: Array) -> list[str]:
    """Return the modality of each spelling. A type with no name of ours takes its commonest spelling."""
    if not has_cell_ranger_type(kinds):
        return ["rna"]  # Another tool's third column, such as the biotype.
    names = {"": "rna", **MODALITY_OF_TYPE}
    for i in np.argsort(-counts, kind="stable"):
        names.setdefault(_letters(kinds[i]), " ".join(kinds[i].split()))
    return [names[_letters(kind)] for kind in kinds]


def split_by_type(name: str, obs: Table, var: Table, open_whole: Callable[[], Matrix]) -> Dataset:
    """Make a modality of each feature type. They share one matrix, which is opened on first use."""
    types = var.column("feature_types") if "feature_types" in var.columns else pd.Series([], dtype=object)
    codes, found = pd.factorize(types)
    names = _modality_names([str(kind) for kind in found], np.bincount(codes[codes >= 0]))
    matrix = cache(open_whole)
    if len(set(names)) == 1:
        return Dataset(name, {names[0]: TenxModality(name, obs, var, matrix)})
    modalities: dict[str, Modality] = {}
    for key in dict.fromkeys(names):
        features = np.flatnonzero(np.isin(codes, [i for i, other in enumerate(names) if other == key]))
        modalities[key] = TenxModality(f"{name}:{key}", obs, var, matrix, features.astype(np.int32))
    return Dataset(name, modalities)


def read_tenx(container: Container, root: Any) -> Dataset | None:
    """Give the item, or None if the file is not from Cell Ranger."""
    if nodes.is_group(nodes.child(root, "matrix")) and "matrix/features" in root:
        features = root["matrix/features"]
        members = [key for key in features if key not in ("name", "_all_tag_keys")]
        members.sort(key=lambda key: (key != "id", key != "feature_type"))
        columns = {VAR_COLUMNS.get(key, key): key for key in members if not nodes.is_group(features[key])}
        if "gene_id" in columns:  # Its features are probes, several to a gene.
            columns |= {"gene_ids": "gene_id", "probe_ids": "id"}
        var = GroupTable(container, "matrix/features", "name", columns)
        obs = GroupTable(container, "matrix", "barcodes", {k: k for k in OBS_COLUMNS if k in root["matrix"]})
        return split_by_type(container.name, obs, var, partial(open_matrix, container, "matrix", tenx=True))
    genomes = [key for key in root if nodes.is_group(root[key]) and {"barcodes", "genes"} <= set(root[key])]
    modalities: dict[str, Modality] = {
        genome if len(genomes) > 1 else "rna": TenxModality(
            f"{container.name}:{genome}",
            GroupTable(container, genome, "barcodes", {}),
            GroupTable(container, genome, "gene_names", {"gene_ids": "genes"}),
            partial(open_matrix, container, genome, tenx=True),
        )
        for genome in genomes
    }
    return Dataset(container.name, modalities) if modalities else None
