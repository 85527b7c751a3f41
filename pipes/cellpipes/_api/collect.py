"""Put per-batch outputs back in cell order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cellpipes._types import Array, Rows
from cellpipes._values.arguments import as_array


def _parts(values: Any) -> list[Any]:
    return [values] if hasattr(values, "shape") or isinstance(values, Mapping) else list(values)


def _is_batch_list(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(getattr(part, "ndim", 0) for part in values)


def collect(rows: Rows, outputs: Any, index: Any) -> Any:
    """Order `outputs`, whose cells `index` gives, as `rows`."""
    index = [as_array(part) for part in _parts(index)]
    if isinstance(outputs, Mapping) and all(_is_batch_list(value) for value in outputs.values()):
        return {key: collect(rows, value, index) for key, value in outputs.items()}
    outputs = _parts(outputs)
    if outputs and isinstance(outputs[0], Mapping):
        return {key: collect(rows, [part[key] for part in outputs], index) for key in outputs[0]}
    values = [as_array(part) for part in outputs]
    sizes, expected = [len(part) if part.ndim else None for part in values], [part.size for part in index]
    if None in sizes or (sizes != expected if len(sizes) == len(expected) else sum(sizes) != sum(expected)):  # type: ignore[arg-type]
        raise ValueError(
            f"The outputs need one row for each entry of the index, but their batches have {sizes[:8]} rows "
            f"and the index's {expected[:8]}."
        )
    given = np.concatenate([part.ravel() for part in index]) if index else np.empty(0, np.int64)
    by_given, by_wanted = np.argsort(given, kind="stable"), np.argsort(rows, kind="stable")
    if not np.array_equal(given[by_given], rows[by_wanted]):
        raise ValueError(_mismatch(rows, given))
    order = np.empty(len(rows), np.int64)
    order[by_wanted] = by_given
    return np.concatenate(values)[order] if values else np.empty(0)


def _mismatch(wanted: Rows, given: Array) -> str:
    rows, inverse = np.unique(np.concatenate([wanted, given]), return_inverse=True)
    needed, found = (np.bincount(part, minlength=len(rows)) for part in np.split(inverse, [len(wanted)]))
    faults = {
        "are missing": found < needed,
        "are repeated": (found > needed) & (needed > 0),
        "are not among these cells": needed == 0,
    }
    listed = [
        f"{mask.sum()} {what} (such as index {rows[mask][0]})" for what, mask in faults.items() if mask.any()
    ]
    return (
        f"The outputs do not cover each cell once: {'; '.join(listed)}. "
        "Collect one whole epoch from all ranks, with no drop_last and no sampling."
    )
