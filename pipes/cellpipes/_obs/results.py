"""From batches back to cells: labels, positions, outputs in cell order, and an AnnData of results."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cellpipes._catalog.encoding import exceeds_float64, unbox
from cellpipes._errors import choices, warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd, scipy
from cellpipes._obs.choosing import per_cell
from cellpipes._types import Array, Rows
from cellpipes._values.tensors import as_array


def decode(categories: Mapping[str, pd.Index], key: str, codes: Any) -> Any:
    if key not in categories:
        raise KeyError(f"The batches have no codes under {key!r}. {choices(key, categories)}")
    labels = categories[key]
    array = _as_whole_numbers(codes, "The codes", len(labels) + 1)
    if len(wrong := array[(array < -1) | (array >= len(labels))]):
        raise ValueError(
            f"{wrong[0]} is no code of {key!r}, which has {len(labels)} labels, and -1 for a missing one. "
            "Use the cells that the codes came from."
        )
    found = pd.Categorical.from_codes(array.astype(np.int64).ravel(), labels)
    if array.ndim == 1:
        return found
    return np.append(labels.to_numpy(object), np.nan)[found.codes].reshape(array.shape)[()]


def positions_of(selection: Selection, index: Any) -> Rows:
    rows = _as_whole_numbers(index, "The index", selection.n_rows)
    return selection.positions_of(rows.ravel()).reshape(rows.shape)


def _as_whole_numbers(values: Any, name: str, n_distinct: int) -> Array:
    if isinstance(values, range) and values[n_distinct:]:  # As an array, it could fill the memory.
        raise ValueError(f"{name} can have only {n_distinct} distinct values, and {values} has more.")
    array = as_array(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, as a batch holds them, not {array.dtype}.")
    return array if array.size else array.astype(np.int64)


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
    places = find_places(rows, given)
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


def _parts(values: Any) -> list[Any]:
    return [values] if hasattr(values, "shape") or isinstance(values, Mapping) else list(values)


def _is_batch_list(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(getattr(part, "ndim", 0) for part in values)


def _fill_of(fill: object, key: str) -> object:
    return fill.get(key, ...) if isinstance(fill, Mapping) else fill


def find_places(rows: Rows, given: Array) -> Array | None:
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


if TYPE_CHECKING:
    from anndata import AnnData

Results: TypeAlias = Mapping[str, object]


def to_anndata(
    selection: Selection, obs: Results | pd.DataFrame | pd.Series | None, obsm: Results | None
) -> AnnData:
    from anndata import AnnData

    if isinstance(obs, pd.Series) and obs.name is not None:
        obs = obs.to_frame()
    if not isinstance(obs, Mapping | pd.DataFrame | None):
        raise TypeError('obs= takes a DataFrame, or names with a value for each cell: {"cluster": values}.')
    if not isinstance(obsm, Mapping | None):
        raise TypeError('obsm= takes names with a row for each cell: {"X_model": embedding}.')
    stored = selection.obs()
    columns = dict(stored.items())
    for name, values in () if obs is None else obs.items():
        columns[name] = per_cell(selection, values, f"obs[{name!r}]")
    index = pd.Index(stored.index.astype(str), dtype=object)
    frame = dict(zip(writable_names(columns), map(writable, columns.values()), strict=True))
    adata = AnnData(obs=pd.DataFrame(frame, index=index))
    obsm = obsm or {}
    for key, (name, values) in zip(writable_names(obsm), obsm.items(), strict=True):
        adata.obsm[key] = _rows(selection, values, f"obsm[{name!r}]", adata.obs_names)
    return adata


def _rows(selection: Selection, values: object, name: str, index: pd.Index) -> object:
    """Return a copy with a row for each cell. pandas objects are aligned by barcode."""
    if isinstance(values, pd.Series | pd.DataFrame):
        frame = pd.DataFrame(values)
        rows = per_cell(selection, pd.Series(np.arange(len(frame)), frame.index), name)
        if rows.hasnans:
            raise ValueError(
                f"{name} has no row for {rows.isna().sum()} cells, such as {index[rows.isna()][0]!r}. "
                "Subset the cells, or fill it in with .reindex(cells.obs.index)."
            )
        frame = frame.take(rows)
        columns = [writable(column) for _, column in frame.items()]
        return pd.DataFrame(dict(zip(writable_names(frame.columns), columns, strict=True)), index=index)
    array = scipy.sparse.csr_matrix(values) if scipy.sparse.issparse(values) else as_array(values)
    if array.shape[:1] != (len(selection),):
        raise ValueError(
            f"{name} has the shape {array.shape}, but there are {len(selection)} cells. To put per-batch "
            "outputs in order, pass cells.collect(outputs, index)."
        )
    # scanpy's neighbour search takes two dimensions, and no half floats.
    array = array[:, None] if array.ndim == 1 else array
    return array.astype(np.float32 if array.dtype == np.float16 else array.dtype)


def writable_names(names: Collection[object]) -> list[str]:
    """Return the names without what h5ad reserves, and still distinct: HDF5 reads a slash as a group."""
    texts = [str(name) for name in names]
    for place, text in enumerate(texts):
        if "/" not in text and text != "_index":
            continue
        new = "index" if text == "_index" else text.replace("/", "_")
        while new in texts:
            new += "_"
        texts[place] = new
        warn(f"h5ad cannot hold the name {text!r}, so it is now {new!r}.")
    return texts


def writable(column: pd.Series, text_dtype: type = str) -> Any:
    """Return the values in a type that `write_h5ad` takes: numbers, bools, or categories of these or text."""
    column = unbox(column)
    if column.dtype.kind in "fc":
        return column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype), na_value=np.nan, copy=True)
    if column.dtype.kind in "biu" and isinstance(column.dtype, np.dtype):
        return column.to_numpy(copy=True)
    if column.dtype.kind in "biu":
        return column.convert_dtypes(dtype_backend="numpy_nullable").array.copy()
    if not isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(str).where(column.notna()).astype("category")
    labels = column.cat.categories
    if not (isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "biuf"):
        labels = labels.astype(str).astype(text_dtype)
    return pd.Categorical.from_codes(column.cat.codes.to_numpy(copy=True), labels, column.cat.ordered)
