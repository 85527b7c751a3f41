"""AnnData and MuData objects: in memory, backed, lazy or views."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellpipes._formats.anndata.frames import LazyTable, frame_element
from cellpipes._formats.anndata.graphs import HeldGraphs
from cellpipes._formats.anndata.matrices import as_matrix
from cellpipes._formats.contract import NO_MODALITY, Dataset, Element, Modality, OpenOptions
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._imports import load_hdf5_filters
from cellpipes._matrix.views import take_columns, take_rows
from cellpipes._types import Array

if TYPE_CHECKING:
    from anndata.experimental.backed import Dataset2D
    from mudata import MuData


def read(data: "AnnData | MuData", name: str, options: OpenOptions) -> Dataset:
    if not hasattr(data, "mod"):
        return Dataset(name, {NO_MODALITY: ObjectModality(data, name, options)})
    modalities: dict[str, Modality] = {}
    for key, adata in data.mod.items():
        if hasattr(adata, "mod"):
            raise ValueError(f"{name}:mod/{key} is itself a MuData. Open that one instead.")
        modalities[key] = ObjectModality(adata, f"{name}:mod/{key}", options)
    return Dataset(name, modalities, GlobalPart(data, name, options), int(data.axis))


def _table(frame: "pd.DataFrame | Dataset2D", name: str) -> Table:
    return FrameTable(frame, name) if isinstance(frame, pd.DataFrame) else LazyTable(frame, name)


def _obsm_element(value: Any, name: str, options: OpenOptions) -> Element:
    if isinstance(value, pd.DataFrame):
        return frame_element(value, name)
    if hasattr(value, "columns"):  # A lazy frame, whose columns do not show how they are compressed.
        load_hdf5_filters()
        return frame_element(value.to_memory(), name)
    return Element(as_matrix(value[:, None] if len(value.shape) == 1 else value, name, options), None)


def _positions(index: slice | Array, length: int) -> Array:
    """Resolve a view's slice, mask or positions."""
    if isinstance(index, slice):
        return np.arange(*index.indices(length))
    positions: Array = np.arange(length)[np.asarray(index)].ravel()
    return positions


class ObjectModality(Modality):
    """An AnnData. A view's matrices are read through its parent, since asking the view would copy them."""

    def __init__(self, adata: AnnData, name: str, options: OpenOptions) -> None:
        self._options = options
        self._adata, self._whole = adata, adata._adata_ref if adata.is_view else adata
        self.name, self.obs = name, _table(adata.obs, f"{name}:obs")

    def elements(self) -> list[str]:
        whole = self._whole
        has_x = ("X" in whole.file if whole.file.is_open else True) if whole.isbacked else whole.X is not None
        return [
            *(["X"] if has_x else []),
            *(f"layers/{key}" for key in whole.layers if key is not None),
            *(["raw/X"] if whole.raw is not None else []),
            *(f"obsm/{key}" for key in whole.obsm),
        ]

    def open(self, path: str) -> Element:
        kind, _, key = path.partition("/")
        adata, whole, name = self._adata, self._whole, f"{self.name}:{path}"
        var: Table | None
        if kind == "obsm":
            matrix, var = _obsm_element(whole.obsm[key], name, self._options)[:2]
        elif kind == "raw":
            matrix = as_matrix(whole.raw.X, name, self._options)
            var = _table(whole.raw.var, f"{self.name}:raw/var")
        else:
            matrix = as_matrix(whole.X if kind == "X" else whole.layers[key], name, self._options)
            var = _table(adata.var, f"{self.name}:var")
            if adata.is_view:
                matrix = take_columns(matrix, _positions(adata._vidx, matrix.shape[1]))
        if adata.is_view:
            matrix = take_rows(matrix, _positions(adata._oidx, matrix.shape[0]))
        return Element(matrix, var)

    def graphs(self) -> HeldGraphs:
        adata, graphs = self._adata, self._whole.obsp
        rows = _positions(adata._oidx, self._whole.n_obs) if adata.is_view and graphs else None
        return HeldGraphs(graphs, self.name, self._options, rows)


class GlobalPart(Modality):
    """The global obs and obsm of a MuData."""

    def __init__(self, mdata: "MuData", name: str, options: OpenOptions) -> None:
        self._mdata, self._options = mdata, options
        self.name, self.obs = name, _table(mdata.obs, f"{name}:obs")

    def elements(self) -> list[str]:
        return [f"obsm/{key}" for key in self._mdata.obsm]

    def open(self, path: str) -> Element:
        return _obsm_element(
            self._mdata.obsm[path.removeprefix("obsm/")], f"{self.name}:{path}", self._options
        )

    def graphs(self) -> HeldGraphs:
        return HeldGraphs(self._mdata.obsp, self.name, self._options)
