"""Attributes and one-dimensional values from the groups and arrays of HDF5 and zarr."""

import math
from typing import Any

import h5py
import numpy as np
import pandas as pd
import psutil
import zarr
from anndata.io import read_elem

from cellpipes._errors import ConflictError
from cellpipes._formats.roots import attribute, guarded
from cellpipes._types import Array

# About what Python takes for a short string and the pointer to it.
STRING_BYTES = 64
R_MISSING_INTEGER = -(2**31)
# By encoding: the attribute or else the array that lists the keys, and how the members' names begin.
NUMBERED_LAYOUTS: dict[tuple[str | None, str | None], tuple[str, str, str]] = {
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
}


def is_group(node: Any) -> bool:
    return isinstance(node, h5py.Group | zarr.Group)


def child(group: Any, name: str) -> Any:
    """Give a member, or None if there is none. Unlike h5py's `get`, it raises for one that is damaged."""
    if isinstance(group, h5py.Group):
        return group[name] if name in group else None  # noqa: SIM401
    return group.get(name)


def is_null(node: Any) -> bool:
    return node is None or text_attribute(node, "encoding-type") == "null"


def text_list_attribute(node: Any, name: str) -> list[str] | None:
    """Read strings. R writers store one string as a list, a list of one as a string, and none as a number."""
    if (value := attribute(node, name)) is None:
        return None
    return [_decode(text) for text in np.ravel(value).tolist() if isinstance(text, str | bytes)]


def text_attribute(node: Any, name: str) -> str | None:
    texts = text_list_attribute(node, name)
    return texts[0] if texts else None


def integer_attribute(node: Any, name: str) -> int:
    """Read a number or a flag that is 0 by default."""
    value = attribute(node, name)
    return 0 if value is None else int(np.ravel(value)[0])


def _decode(text: str | bytes) -> str:
    if isinstance(text, str):
        return text
    try:
        return text.decode()
    except UnicodeDecodeError:  # R on Windows writes its own code page.
        return text.decode("latin-1")


def length_of(node: Any) -> int:
    """Give the number of values in a column of any encoding, without reading it."""
    if is_group(node):
        return length_of(node["codes" if "codes" in node else "values"])
    if not hasattr(node, "shape"):
        raise ValueError(f"{node.name} is neither an array nor a group.")
    return int(node.shape[0]) if node.shape else 1


def check_fits_memory(length: int, item_bytes: int, name: str) -> None:
    if length * item_bytes > psutil.virtual_memory().total:
        raise ValueError(
            f"{name} claims {length:,} entries, more than this machine's memory holds. "
            "Its header is probably damaged."
        )


def check_names_are_stored(node: Any, name: str) -> None:
    """Refuse a header that claims far more names than the file has room for."""
    if not isinstance(node, h5py.Dataset) or node.size <= 10**6 or node.is_virtual:
        return
    # By chunks, since numbered names can compress to next to nothing.
    room = node.id.get_num_chunks() * math.prod(node.chunks) if node.chunks else node.id.get_storage_size()
    if room * 100 < node.size:
        raise ValueError(f"{name} claims {node.size:,} names but stores next to none. Its header is damaged.")


def read_array(node: Any, name: str, field: str | None = None) -> Array:
    """Read an array or a field of one, with text as objects and numbers in native byte order."""
    dtype = np.dtype(node.dtype)
    check_fits_memory(node.size or 0, dtype.itemsize + STRING_BYTES * (dtype.kind in "OSUT"), name)
    if dtype.hasobject:
        node = guarded(node)
    if field is None:
        values = np.atleast_1d(node[()])
    else:
        values = node[field] if isinstance(node, h5py.Dataset) else node[()][field]
    if values.dtype.kind not in "OSUT":
        return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    texts = values.ravel().tolist()
    try:
        texts = list(map(bytes.decode, texts))
    except (TypeError, UnicodeDecodeError):
        texts = [_decode(text) if isinstance(text, bytes) else text for text in texts]
    return np.array(texts, dtype=object).reshape(values.shape)


def read_column(node: Any, name: str) -> Any:
    """Read a plain, categorical or nullable column as a numpy or pandas array.

    These are told by their members, since anndata's readers need tags that many writers omit or misspell.
    """
    if not is_group(node):
        values = read_array(node, name)
        if values.size != len(values):
            raise ConflictError(f"{name} has shape {values.shape}, and is not a column.")
        names = enum_names(node.dtype)
        return from_enum(values.ravel(), names) if names else values.ravel()
    if "levels" in node and "values" in node:  # An h5Seurat's factor, numbered from 1.
        codes = read_column(node["values"], name)
        return categorical(np.where(codes > 0, codes - 1, codes), node["levels"], name)
    if "codes" in node and "categories" in node:
        ordered = bool(integer_attribute(node, "ordered"))
        return categorical(read_column(node["codes"], name), node["categories"], name, ordered=ordered)
    if "values" in node and "mask" in node:
        if length_of(node["values"]) != length_of(node["mask"]):
            raise ValueError(f"{name} has values and a mask whose lengths disagree.")
        values = pd.array(read_column(node["values"], name))
        values[read_column(node["mask"], name).astype(bool)] = None
        return values
    return read_elem(guarded(node))


def enum_names(dtype: Any) -> dict[str, int]:
    """Return the value of each name, if this is an HDF5 enum: hdf5r stores factors and logicals so."""
    return {_decode(name): value for name, value in (h5py.check_enum_dtype(dtype) or {}).items()}


def from_enum(values: Array, names: dict[str, int]) -> Any:
    """Return a factor as a categorical, and a logical as its zeros and ones, with NA missing."""
    numbers = values.astype(values.dtype.str)
    if set(names) <= {"FALSE", "TRUE", "NA"}:
        is_missing = numbers == names["NA"] if "NA" in names else np.zeros(len(numbers), bool)
        return pd.arrays.IntegerArray(numbers, is_missing) if is_missing.any() else numbers
    labels = sorted(names, key=names.__getitem__)
    return pd.Categorical.from_codes(
        pd.Index([names[label] for label in labels]).get_indexer(numbers), labels
    )


def factor_levels(table: Any, member: str) -> Any:
    """Return the node with a column's labels, if SeuratDisk left it there with nothing that points to it."""
    if not isinstance(table, h5py.Group) or "__categories" not in table:
        return None
    is_coded = not is_group(table[member]) and table[member].dtype.kind in "iu"
    return child(table["__categories"], member) if is_coded else None


def categorical(codes: Array, labels: Any, name: str, *, ordered: bool = False) -> pd.Categorical:
    """Join codes with the node that holds their labels."""
    check_names_are_stored(labels, name)
    categories = pd.Index(np.asarray(read_column(labels, name)))
    if codes.dtype.kind == "f":
        codes = np.nan_to_num(codes, nan=-1).astype(np.int64)
    if codes.dtype.kind == "i" and codes.dtype.itemsize >= 4:
        codes = np.where(codes == R_MISSING_INTEGER, -1, codes)
    if len(codes) and not -1 <= int(codes.min()) <= int(codes.max()) < len(categories):
        raise ValueError(
            f"{name} has codes from {codes.min()} to {codes.max()}, but {len(categories)} categories. "
            "The file is damaged."
        )
    return pd.Categorical.from_codes(codes, categories, ordered=ordered)


def numbered_members(group: Any, name: str) -> list[tuple[str, str]] | None:
    """Pair keys with members where these are numbered, as anndata 0.14 can write them; else give None."""
    spec = text_attribute(group, "encoding-type"), text_attribute(group, "encoding-version")
    if spec not in NUMBERED_LAYOUTS:
        return None
    attribute, array, stem = NUMBERED_LAYOUTS[spec]
    keys = text_list_attribute(group, attribute)
    return [
        (key, f"{stem}_{i}")
        for i, key in enumerate(read_column(group[array], name) if keys is None else keys)
    ]


def members_of(node: Any, name: str) -> dict[str, str]:
    """Give the member of a group, or the field of a compound array, that holds each key of a mapping."""
    if node is None:
        return {}
    if not is_group(node):
        return {field: field for field in node.dtype.names or ()}
    numbered = numbered_members(node, name)
    return {key: key for key in sorted(node)} if numbered is None else dict(numbered)
