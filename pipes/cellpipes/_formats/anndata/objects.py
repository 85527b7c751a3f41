"""AnnData and MuData objects: in memory, backed, lazy or views."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellpipes._formats.anndata.frames import LazyTable, frame_element
from cellpipes._formats.anndata.matrices import as_matrix
from cellpipes._formats.contract import NO_MODALITY, Dataset, Element, Modality, OpenOptions
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._imports import load_hdf5_filters
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import take_columns, take_rows
from cellpipes._types import Array

if TYPE_CHECKING:
    from anndata.experimental.backed import Dataset2D
    from mudata import MuData


def read(data: "AnnData | MuData", name: str, options: OpenOptions) -> Dataset:
    if not hasattr(data, "mod"):
        return Dataset(name, {NO_MODALITY: _read_anndata(data, name, options)})
    modalities: dict[str, Modality] = {}
    for key, adata in data.mod.items():
        if hasattr(adata, "mod"):
            raise ValueError(f"{name}:mod/{key} is itself a MuData. Open that one instead.")
        modalities[key] = _read_anndata(adata, f"{name}:mod/{key}", options)
    return Dataset(name, modalities, _read_global_part(data, name, options), int(data.axis))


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


def _read_anndata(adata: AnnData, name: str, options: OpenOptions) -> Modality:
    """A view's matrices are read through its parent, since asking the view would copy them."""
    whole = adata._adata_ref if adata.is_view else adata
    var = partial(_table, adata.var, f"{name}:var")

    def open_element(path: str) -> Element:
        (kind, _, key), where = path.partition("/"), f"{name}:{path}"
        features: Table | None
        if kind == "obsm":
            matrix, features = _obsm_element(whole.obsm[key], where, options)[:2]
        elif kind == "raw":
            matrix = as_matrix(whole.raw.X, where, options)
            features = _table(whole.raw.var, f"{name}:raw/var")
        else:
            matrix, features = (
                as_matrix(whole.X if kind == "X" else whole.layers[key], where, options),
                var(),
            )
            if adata.is_view:
                matrix = take_columns(matrix, _positions(adata._vidx, matrix.shape[1]))
        if adata.is_view:
            matrix = take_rows(matrix, _positions(adata._oidx, matrix.shape[0]))
        return Element(matrix, features)

    has_x = ("X" in whole.file if whole.file.is_open else True) if whole.isbacked else whole.X is not None
    paths = [
        *(["X"] if has_x else []),
        *(f"layers/{key}" for key in whole.layers if key is not None),
        *(["raw/X"] if whole.raw is not None else []),
        *(f"obsm/{key}" for key in whole.obsm),
    ]
    matrices = {path: partial(open_element, path) for path in paths}
    rows = _positions(adata._oidx, whole.n_obs) if adata.is_view and whole.obsp else None
    graphs = _graphs(whole.obsp, name, options, rows)
    return Modality(_table(adata.obs, f"{name}:obs"), var, matrices, graphs=graphs, name=name)


def _read_global_part(mdata: "MuData", name: str, options: OpenOptions) -> Modality:
    matrices = {
        f"obsm/{key}": partial(_obsm_element, value, f"{name}:obsm/{key}", options)
        for key, value in mdata.obsm.items()
    }
    graphs = _graphs(mdata.obsp, name, options)
    return Modality(_table(mdata.obs, f"{name}:obs"), None, matrices, graphs=graphs, name=name)


def _graphs(
    obsp: Mapping[str, object], name: str, options: OpenOptions, rows: Array | None = None
) -> dict[str, Callable[[], RowReader]]:
    """Return the graphs that an object has now. A view has its parent's, and its `rows` in them."""
    return {key: partial(_open_graph, obsp[key], f"{name}:obsp/{key}", options, rows) for key in obsp}


def _open_graph(value: object, name: str, options: OpenOptions, rows: Array | None) -> RowReader:
    graph = as_matrix(value, name, options)
    return graph if rows is None else take_rows(take_columns(graph, rows), rows)
