"""An AnnData's DataFrames: those in obsm, and the lazy ones of `read_lazy`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.contract import Element
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table, as_names
from cellpipes._imports import load_hdf5_filters
from cellpipes._matrix.readers import MemoryDense
from cellpipes._types import Array

if TYPE_CHECKING:
    from anndata.experimental.backed import Dataset2D


class LazyTable(Table):
    """The obs or var of an AnnData from `read_lazy`."""

    def __init__(self, frame: "Dataset2D", name: str) -> None:
        load_hdf5_filters()  # A lazy column does not show how it is compressed.
        self._frame = frame
        self.name, self.n_rows = name, frame.shape[0]
        index = getattr(frame, "true_index_dim", None)
        self.columns = [str(column) for column in frame.columns if column != index]

    def names(self, rows: slice = ALL_ROWS) -> Array:
        # Without `load_annotation_index`, `.index` holds row numbers.
        return as_names(getattr(self._frame, "true_index", self._frame.index)[rows])

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        return self._frame[[name]].to_memory()[name].iloc[rows].reset_index(drop=True)

    def chunk_rows(self) -> int:
        return self.n_rows  # `true_index` reads all of the names.

    def __reduce__(self) -> tuple[type[FrameTable], tuple[pd.DataFrame, str]]:
        # Its columns refer to open files.
        return FrameTable, (self.frame(), self.name)


def frame_element(frame: pd.DataFrame, name: str) -> Element:
    """Return a DataFrame in obsm as a matrix whose features are its columns."""
    kinds = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes]
    if others := [column for column, kind in zip(frame, kinds, strict=True) if kind.kind not in "biuf"]:
        raise TypeError(f"{name} is not a matrix: these columns are not numbers: {listing(others)}.")
    dtype = np.result_type(*set(kinds)) if kinds else np.dtype(np.float32)
    if frame.isna().any(axis=None):
        values = frame.to_numpy(np.result_type(dtype, np.float32), na_value=np.nan)
    else:
        values = frame.to_numpy(dtype)
    var = FrameTable(pd.DataFrame(index=frame.columns), f"{name} columns")
    return Element(MemoryDense(np.ascontiguousarray(values), name), var)
