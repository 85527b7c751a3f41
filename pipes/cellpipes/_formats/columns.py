"""Table columns in HDF5 and zarr, in the encodings of anndata and of R's writers."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from cellpipes._errors import ConflictError
from cellpipes._formats import nodes
from cellpipes._formats.nodes import Group, Node, is_group
from cellpipes._formats.tables import ALL_ROWS
from cellpipes._imports import LazyModule, is_instance, pd
from cellpipes._types import Array

# A numpy array, or a categorical or nullable array of pandas.
Values: TypeAlias = "Array | pd.api.extensions.ExtensionArray"

R_MISSING_INTEGER = -(2**31)
_anndata_io = LazyModule("anndata.io")


def length_of(node: Node) -> int:
    """Return the number of values in a column of any encoding, without reading it."""
    if is_group(node):
        return length_of(node["codes" if "codes" in node else "values"])
    if not hasattr(node, "shape"):
        raise ValueError(f"{node.name} is neither an array nor a group.")
    return int(node.shape[0]) if node.shape else 1


def read_column(node: Node, name: str, rows: slice = ALL_ROWS) -> Values:
    """Read a plain, categorical or nullable column.

    The members show which it is, since anndata's readers need tags that many writers omit or misspell.
    """
    if not is_group(node):
        values = nodes.read_array(node, name, rows)
        if values.size != len(values):
            raise ConflictError(f"{name} has shape {node.shape}, and is not a column.")
        names = enum_names(node.dtype)
        return from_enum(values.ravel(), names) if names else values.ravel()
    if "levels" in node and "values" in node:  # An h5Seurat's factor, numbered from 1.
        codes = read_column(node["values"], name, rows)
        return categorical(np.where(codes > 0, codes - 1, codes), node["levels"], name)
    if "codes" in node and "categories" in node:
        ordered = bool(nodes.integer_attribute(node, "ordered"))
        return categorical(read_column(node["codes"], name, rows), node["categories"], name, ordered=ordered)
    if "values" in node and "mask" in node:
        if length_of(node["values"]) != length_of(node["mask"]):
            raise ValueError(f"{name} has values and a mask whose lengths disagree.")
        values = pd.array(read_column(node["values"], name, rows))
        values[read_column(node["mask"], name, rows).astype(bool)] = None
        return values
    values = _anndata_io.read_elem(nodes.readable(node))
    return values if rows == ALL_ROWS else values[rows]


def enum_names(dtype: np.dtype[Any]) -> dict[str, int]:
    """Return the value of each name, if this is an HDF5 enum: hdf5r stores factors and logicals so."""
    names = dtype.metadata.get("enum", {}) if dtype.metadata else {}  # Where h5py keeps them.
    return {nodes.decode(name): value for name, value in names.items()}


def from_enum(values: Array, names: dict[str, int]) -> Values:
    """Return a factor as a categorical, and a logical as its zeros and ones, with NA missing."""
    numbers = values.astype(values.dtype.str)
    if set(names) <= {"FALSE", "TRUE", "NA"}:
        is_missing = numbers == names["NA"] if "NA" in names else np.zeros(len(numbers), bool)
        return pd.arrays.IntegerArray(numbers, is_missing) if is_missing.any() else numbers
    labels = sorted(names, key=names.__getitem__)
    return pd.Categorical.from_codes(
        pd.Index([names[label] for label in labels]).get_indexer(numbers), labels
    )


def factor_levels(table: Group, member: str) -> Node | None:
    """Return the node with a column's labels, if SeuratDisk left it there with nothing that points to it."""
    if not is_instance(table, "h5py.Group") or "__categories" not in table:
        return None
    is_coded = not is_group(table[member]) and table[member].dtype.kind in "iu"
    return nodes.child(table["__categories"], member) if is_coded else None


def categorical(codes: Array, labels: Node, name: str, *, ordered: bool = False) -> pd.Categorical:
    """Join codes with the node that holds their labels."""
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
