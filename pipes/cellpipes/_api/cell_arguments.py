"""From what users pass to `Cells` to checked arrays with an entry for each position."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cellpipes._api import derive, queries
from cellpipes._catalog.codes import narrow, recode
from cellpipes._catalog.encoding import Column, encode_column
from cellpipes._feeds.selection import Selection, as_positions
from cellpipes._imports import pd
from cellpipes._stages.schema import MatrixSchema
from cellpipes._types import Array, Rows
from cellpipes._values.arguments import as_array, holds_tensors, is_mask, mask_array

# Among more cells than this, a 0 or 1 for each is a mask of the wrong type, and not a list of positions.
_FEW_CELLS = 16


def positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}.")
    return operator.index(value)


def matrix_of(selection: Selection, key: str, method: str) -> MatrixSchema:
    schema = derive.with_matrices(selection, method).schema
    schema.require_matrix(key, method)
    return schema.matrices[key]


def per_cell(selection: Selection, values: Any, name: str) -> pd.Series:
    """Return one value for each position. A Series is aligned by barcode."""
    if isinstance(values, pd.Series):
        return _align(selection, values, name).reset_index(drop=True)
    if holds_tensors(values) or isinstance(values, np.ndarray):
        values = values if isinstance(values, np.ndarray) else as_array(values)
        # pandas cannot group by half floats.
        values = (values.astype(np.float32) if values.dtype == np.float16 else values)[()]
    if pd.api.types.is_scalar(values):
        return pd.Series(values, index=pd.RangeIndex(len(selection)))
    if np.ndim(values) != 1 or len(values) != len(selection):
        raise ValueError(f"{name} has the shape {np.shape(values)}, but there are {len(selection)} cells.")
    return pd.Series(values, copy=True)


def assigned_column(selection: Selection, values: Any, name: str) -> tuple[pd.Series, Column]:
    """Return a new column as obs and as batches hold it."""
    series = per_cell(selection, values, name)
    column = encode_column(series, name)
    if column.categories is not None and isinstance(values, pd.Series) and not series.isna().all():
        # All the Series' labels count, so that it gives the same codes in each part of a split.
        labels = encode_column(values, name).categories
        if labels is not None and not labels.equals(column.categories):
            column = encode_column(series, name, categories=labels)
    return series, column


def _align(selection: Selection, values: pd.Series, name: str) -> pd.Series:
    if selection.has_barcodes(values.index):
        return values.copy()
    by_position = "To match by position, pass its .to_numpy()."
    codes, labels = pd.factorize(values.index.to_flat_index().astype(object), use_na_sentinel=False)
    labels = pd.Index(labels, dtype=object, tupleize_cols=False)
    slices = (narrow(labels.get_indexer(own)) for own in selection.barcode_slices())
    found = np.concatenate([np.empty(0, np.int8), *slices])
    if not len(matched := np.flatnonzero(found >= 0)) and len(selection):
        example = selection.barcode_at(0)
        raise ValueError(f"{name} is a Series with none of the barcodes, such as {example!r}. {by_position}")
    # A subset may hold one cell many times, which is no repeat.
    distinct = matched[np.unique(selection.rows_at(matched), return_index=True)[1]]
    for used in (codes[np.isin(codes, found[distinct])], found[distinct]):
        if len(repeats := used[pd.Index(used).duplicated()]):
            raise ValueError(
                f"{name} cannot be aligned, because the barcode {labels[repeats[0]]!r} repeats. {by_position}"
            )
    if values.dtype == bool and len(matched) < len(selection):
        values = values.astype("boolean")
    row_of_label = np.empty(len(labels), np.int64)
    row_of_label[codes] = np.arange(len(codes))
    return values.reset_index(drop=True).reindex(recode(found, row_of_label))


def choose(selection: Selection, which: Any, variables: Mapping[str, Any]) -> Rows:
    """Return the positions that `subset` is asked for. `variables` serve a query's `@name`."""
    if isinstance(which, slice):
        return np.arange(*which.indices(len(selection)), dtype=np.int64)
    if isinstance(which, str):
        return as_positions(queries.evaluate(selection, which, variables), len(selection))
    positions = locate(selection, which)
    if len(positions) == len(selection) > _FEW_CELLS and positions.max() <= 1:
        raise TypeError(
            "There is an integer 0 or 1 for each cell. As positions, these would repeat the first two cells. "
            "For a mask, pass bools, such as `values == 1`."
        )
    return positions


def locate(selection: Selection, which: Any) -> Rows:
    """Convert positions or a mask. A mask that is a Series is aligned by barcode."""
    if is_mask(which):
        is_named = not isinstance(which.index, pd.RangeIndex)
        which = mask_array(_align(selection, which, "The mask") if is_named else which, "cells")
    return as_positions(which, len(selection))


def as_fractions(fractions: float | Sequence[float], count: int) -> Array:
    shares = as_array(fractions)
    if shares.ndim == 0 and shares.dtype.kind == "f":
        shares = np.array([float(shares), 1 - float(shares)])
    if shares.ndim == 1 and shares.dtype.kind in "iu" and shares.sum() == count > 0:
        shares = shares / count
    if shares.ndim != 1 or not (shares >= 0).all() or abs(shares.sum() - 1) > 1e-6:
        raise ValueError(f"The fractions must be a list that sums to 1, such as [0.9, 0.1], not {fractions}.")
    return np.asarray(shares / shares.sum())


def cumulative_weights(
    selection: Selection, weights: Any, balance: str | Sequence[str] | None
) -> Array | None:
    """Return the running sum of each position's chance. With both, weights apply within each class."""
    if weights is None and balance is None:
        return None
    if weights is None:
        chances = np.ones(len(selection))
    else:
        series = (
            selection.series(weights) if isinstance(weights, str) else per_cell(selection, weights, "weights")
        )
        try:
            chances = series.to_numpy(np.float64, na_value=np.nan, copy=True)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"weights must be numbers ({error}). To even out labels, pass balance=."
            ) from None
        if not (np.isfinite(chances).all() and (chances >= 0).all() and chances.any()):
            raise ValueError("weights must be finite, not negative, not missing, and not all zero.")
    if balance is not None:
        classes, labels = selection.groups(balance)
        totals = np.zeros(len(labels))
        np.add.at(totals, classes, chances)
        totals[totals == 0] = 1
        for start in range(0, len(chances), 1 << 22):
            chances[start : start + (1 << 22)] /= totals[classes[start : start + (1 << 22)]]
    return np.asarray(np.cumsum(chances, out=chances))
