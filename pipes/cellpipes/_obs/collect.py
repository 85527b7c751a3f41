"""Put per-batch outputs back in cell order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cellpipes._catalog.encoding import exceeds_float64
from cellpipes._imports import pd
from cellpipes._types import Array, Rows
from cellpipes._values.arguments import as_array


def _parts(values: Any) -> list[Any]:
    return [values] if hasattr(values, "shape") or isinstance(values, Mapping) else list(values)


def _is_batch_list(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(getattr(part, "ndim", 0) for part in values)


def collect(rows: Rows, outputs: Any, index: Any, fill: object = ...) -> Any:
    """Order `outputs`, whose cells `index` gives, as `rows`. Gaps get `fill`, unless that is `...`."""
    index = [as_array(part) for part in _parts(index)]
    if isinstance(outputs, Mapping) and all(_is_batch_list(value) for value in outputs.values()):
        return {key: collect(rows, value, index, _fill_of(fill, key)) for key, value in outputs.items()}
    outputs = _parts(outputs)
    if outputs and isinstance(outputs[0], Mapping):
        return {
            key: collect(rows, [part[key] for part in outputs], index, _fill_of(fill, key))
            for key in outputs[0]
        }
    values = [as_array(part) for part in outputs]
    sizes, expected = [len(part) if part.ndim else None for part in values], [part.size for part in index]
    if None in sizes or (sizes != expected if len(sizes) == len(expected) else sum(sizes) != sum(expected)):  # type: ignore[arg-type]
        raise ValueError(
            f"The outputs need one row for each entry of the index, but their batches have {sizes[:8]} rows "
            f"and the index's {expected[:8]}."
        )
    given = np.concatenate([part.ravel() for part in index]) if index else np.empty(0, np.int64)
    places = _places(rows, given)
    if places is None or (fill is ... and len(given) < len(rows)):
        raise ValueError(_mismatch(rows, given, may_lack=fill is not ...))
    joined = np.concatenate(values) if values else np.empty(0)
    shape = (len(rows), *joined.shape[1:])
    if fill is ...:
        result = np.empty(shape, joined.dtype)
    else:
        fill = as_array(fill)
        result = np.full(shape, fill, _dtype_with(joined.dtype, fill))
        became_floats = result.dtype.kind == "f" and joined.dtype.kind in "iu"
        if became_floats and exceeds_float64(pd.Series(joined.ravel(), copy=False)):
            raise OverflowError(
                f"fill={fill} would turn the outputs into floats, which round their largest integers. Choose "
                f"a fill that {joined.dtype} holds."
            )
    result[places] = joined
    return result


def _fill_of(fill: object, key: str) -> object:
    return fill.get(key, ...) if isinstance(fill, Mapping) else fill


def _places(rows: Rows, given: Array) -> Array | None:
    """Return the position in `rows` of each given row, or None if one has none. Repeats pair up in order."""
    by_given, by_wanted = np.argsort(given, kind="stable"), np.argsort(rows, kind="stable")
    found, wanted = given[by_given], rows[by_wanted]
    earlier_repeats = np.arange(len(found)) - np.searchsorted(found, found)
    slots = np.searchsorted(wanted, found) + earlier_repeats
    if (slots >= len(wanted)).any() or not np.array_equal(wanted[slots], found):
        return None
    places = np.empty(len(given), np.int64)
    places[by_given] = by_wanted[slots]
    return places


def _dtype_with(dtype: np.dtype[np.generic], fill: Array) -> np.dtype[np.generic]:
    """Return the outputs' type if it holds `fill`, or else a wider one. It does not depend on the gaps."""
    if dtype.kind not in "biuf" or fill.dtype.kind not in "biuf":
        return np.result_type(dtype, fill) if dtype.kind == fill.dtype.kind else np.dtype(object)
    with np.errstate(all="ignore"):
        held = fill.astype(dtype)
    # A float may round, but not overflow.
    if np.all(np.isinf(held) == np.isinf(fill) if dtype.kind == "f" else held == fill):
        return dtype
    return np.result_type(dtype, fill)


def _mismatch(wanted: Rows, given: Array, *, may_lack: bool) -> str:
    rows, inverse = np.unique(np.concatenate([wanted, given]), return_inverse=True)
    needed, found = (np.bincount(part, minlength=len(rows)) for part in np.split(inverse, [len(wanted)]))
    faults = {
        "are missing": (found < needed) & (not may_lack),
        "are repeated": (found > needed) & (needed > 0),
        "are not among these cells": needed == 0,
    }
    listed = [
        f"{mask.sum()} {what} (such as index {rows[mask][0]})" for what, mask in faults.items() if mask.any()
    ]
    return (
        f"The outputs do not cover each cell once: {'; '.join(listed)}. "
        "Collect one whole epoch from all ranks, with no drop_last and no sampling."
        + ("" if may_lack else " To leave gaps on purpose, pass fill=.")
    )
