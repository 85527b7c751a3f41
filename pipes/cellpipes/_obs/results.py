"""`Cells.to_anndata`: obs and results as an AnnData that scanpy can use and anndata can write."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cellpipes._catalog.encoding import unbox
from cellpipes._errors import warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd, scipy
from cellpipes._obs.choosing import per_cell
from cellpipes._values.arguments import as_array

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
    frame = dict(zip(_writable_names(columns), map(_writable, columns.values()), strict=True))
    adata = AnnData(obs=pd.DataFrame(frame, index=index))
    obsm = obsm or {}
    for key, (name, values) in zip(_writable_names(obsm), obsm.items(), strict=True):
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
        columns = [_writable(column) for _, column in frame.items()]
        return pd.DataFrame(dict(zip(_writable_names(frame.columns), columns, strict=True)), index=index)
    array = scipy.sparse.csr_matrix(values) if scipy.sparse.issparse(values) else as_array(values)
    if array.shape[:1] != (len(selection),):
        raise ValueError(
            f"{name} has the shape {array.shape}, but there are {len(selection)} cells. To put per-batch "
            "outputs in order, pass cells.collect(outputs, index)."
        )
    # scanpy's neighbour search takes two dimensions, and no half floats.
    array = array[:, None] if array.ndim == 1 else array
    return array.astype(np.float32 if array.dtype == np.float16 else array.dtype)


def _writable_names(names: Collection[object]) -> list[str]:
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


def _writable(column: pd.Series) -> object:
    """Return the values in a type that `write_h5ad` takes: numbers, bools, or categories of these or text."""
    column = unbox(column)
    if column.dtype.kind == "f":
        return column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype), na_value=np.nan, copy=True)
    if column.dtype.kind in "biu":
        is_arrow = isinstance(column.dtype, pd.ArrowDtype)
        return (column.convert_dtypes(dtype_backend="numpy_nullable") if is_arrow else column).array.copy()
    if not isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(str).where(column.notna()).astype("category")
    labels = column.cat.categories
    if not (isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "biuf"):
        labels = labels.astype(str)
    return pd.Categorical.from_codes(column.cat.codes.to_numpy(copy=True), labels, column.cat.ordered)
