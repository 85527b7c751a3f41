"""Write obs and var in the encodings that every anndata since 0.8 reads.

anndata's own writer for tables follows the installed pandas and anndata, and its newest encodings are
unknown to older readers.
"""

from collections.abc import Iterable

import h5py
import numpy as np
import pandas as pd

from cellpipes._catalog.encoding import unbox
from cellpipes._formats.tables import as_names
from cellpipes._types import Array


def tag(node: h5py.HLObject, encoding: str, version: str = "0.1.0") -> h5py.HLObject:
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return node


def mapping(parent: h5py.Group, name: str) -> h5py.Group:
    return tag(parent.require_group(name), "dict")


def write_array(parent: h5py.Group, name: str, values: Array) -> None:
    if values.dtype.kind in "biufc":
        tag(parent.create_dataset(name, data=values), "array", "0.2.0")
    else:
        texts = parent.create_dataset(name, data=as_names(values), dtype=h5py.string_dtype())
        tag(texts, "string-array", "0.2.0")


def write_table(
    parent: h5py.Group, name: str, index: pd.Index, columns: Iterable[tuple[str, pd.Series]]
) -> list[str]:
    """Write one column at a time, and return the names of those that HDF5 has no place for."""
    group = tag(parent.create_group(name), "dataframe", "0.2.0")
    written, refused = [], []
    for column, values in columns:
        if _is_free(group, column):
            _write_column(group, column, values)
            written.append(column)
        else:
            refused.append(column)
    key = index.name if isinstance(index.name, str) and _is_free(group, index.name) else "_index"
    write_array(group, key, as_names(index))
    group.attrs["_index"] = key
    group.attrs.create("column-order", written, dtype=h5py.string_dtype())
    return refused


def _is_free(group: h5py.Group, name: str) -> bool:
    """Return whether the name can be written. A slash makes a subgroup, unless a column is in the way."""
    parts = name.split("/")
    if name == "_index" or {"", "."} & set(parts):
        return False
    above = (group.get("/".join(parts[:end])) for end in range(1, len(parts)))
    return not any(node is not None and "encoding-type" in node.attrs for node in above) and name not in group


def _write_column(table: h5py.Group, name: str, values: pd.Series) -> None:
    values = unbox(values)
    kind = values.dtype.kind
    if values.dtype != "category" and kind not in "biufc" and values.hasnans:
        values = values.astype("category")
    if values.dtype == "category":
        group = tag(table.create_group(name), "categorical", "0.2.0")
        group.attrs["ordered"] = bool(values.cat.ordered)
        write_array(group, "codes", values.cat.codes.to_numpy())
        write_array(group, "categories", np.asarray(values.cat.categories))
    elif isinstance(values.dtype, np.dtype) or kind not in "biuf":
        write_array(table, name, values.to_numpy())
    elif kind == "f":
        write_array(table, name, values.to_numpy(values.dtype.numpy_dtype, na_value=np.nan))
    else:
        group = tag(table.create_group(name), "nullable-boolean" if kind == "b" else "nullable-integer")
        blank = False if kind == "b" else 0
        write_array(group, "values", values.to_numpy(values.dtype.numpy_dtype, na_value=blank))
        write_array(group, "mask", values.isna().to_numpy())
