"""The groups, arrays and attributes of HDF5 and zarr. Read them within `Container.root`."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from cellpipes._formats.containers.hdf5 import guards
from cellpipes._formats.containers.hdf5.guards import load_filters_of
from cellpipes._formats.containers.hdf5.walked import WalkedArray, WalkedNode
from cellpipes._formats.tables import ALL_ROWS
from cellpipes._imports import is_instance
from cellpipes._runtime.machine import PHYSICAL_MEMORY
from cellpipes._types import Array

if TYPE_CHECKING:
    from typing_extensions import TypeIs

# About what Python takes for a short string and the pointer to it.
STRING_BYTES = 64


class Group(Protocol):
    """What h5py.Group and zarr.Group share."""

    name: str
    attrs: Mapping[str, Any]

    def get(self, path: str) -> Any: ...
    def __getitem__(self, path: str) -> Any: ...
    def __contains__(self, path: str) -> bool: ...
    def __iter__(self) -> Iterator[str]: ...


class ArrayNode(Protocol):
    """What h5py.Dataset and zarr.Array share."""

    name: str
    attrs: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, selection: object) -> Array: ...


Node: TypeAlias = Group | ArrayNode


def is_group(node: Node | None) -> "TypeIs[Group]":
    return hasattr(node, "keys")


def child(group: Group, name: str) -> Any:
    """Return a member, or None if there is none. Unlike h5py's `get`, it raises for one that is damaged."""
    if is_instance(group, "h5py.Group"):
        return group[name] if name in group else None  # noqa: SIM401
    return group.get(name)


def is_null(node: Node | None) -> bool:
    return node is None or text_attribute(node, "encoding-type") == "null"


def attribute(node: Node, name: str) -> Any:
    """Return an attribute's value, or None if there is none."""
    if name not in node.attrs:
        return None
    return guards.read_attribute(node, name) if is_instance(node, "h5py.HLObject") else node.attrs[name]


def text_list_attribute(node: Node, name: str) -> list[str] | None:
    """Read strings. R writers store one string as a list, a list of one as a string, and none as a number."""
    if (value := attribute(node, name)) is None:
        return None
    if type(value) is str:
        return [value]
    return [decode(text) for text in np.ravel(value).tolist() if isinstance(text, str | bytes)]


def text_attribute(node: Node, name: str) -> str | None:
    texts = text_list_attribute(node, name)
    return texts[0] if texts else None


def integer_attribute(node: Node, name: str) -> int:
    """Read a number or a flag that is 0 by default."""
    value = attribute(node, name)
    return 0 if value is None else int(np.ravel(value)[0])


def decode(text: str | bytes) -> str:
    try:
        return text.decode() if isinstance(text, bytes) else text
    except UnicodeDecodeError as error:  # R on Windows writes Latin-1, and the file does not say so.
        return error.object.decode("latin-1")


def check_fits_memory(length: int, item_bytes: int, name: str) -> None:
    if length * item_bytes > PHYSICAL_MEMORY:
        raise ValueError(
            f"{name} claims {length:,} entries, more than this machine's memory holds. "
            "Its header is probably damaged."
        )


def readable(node: Node, rows: slice = ALL_ROWS) -> Any:
    """Return the node ready for reading `rows`: in HDF5, with its filters loaded and its strings guarded."""
    if isinstance(node, WalkedNode):
        node = node.in_h5py()
    if not is_instance(node, "h5py.HLObject"):
        return node
    load_filters_of(node)
    return guards.guarded(node, rows) if is_group(node) or node.dtype.hasobject else node


def read_array(node: ArrayNode, name: str, rows: slice = ALL_ROWS, field: str | None = None) -> Array:
    """Read rows of an array or of one field, with text as objects and numbers in native byte order."""
    dtype, shape = np.dtype(node.dtype), node.shape or (1,)
    count = len(range(shape[0])[rows]) * math.prod(shape[1:])
    check_fits_memory(count, dtype.itemsize + STRING_BYTES * (dtype.kind in "OSUT"), name)
    values = node.read(rows) if isinstance(node, WalkedArray) else None
    if values is None:
        source = readable(node, rows)
        if field is not None and is_instance(node, "h5py.Dataset"):
            source, field = source.fields(field), None
        values = source[rows] if node.shape else np.atleast_1d(source[()])[rows]
    values = values if field is None else values[field]
    if values.dtype.kind not in "OSUT":
        return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    texts = values.ravel().tolist()
    try:
        texts = list(map(bytes.decode, texts))  # With no Python call for each of millions of barcodes.
    except (TypeError, UnicodeDecodeError):
        texts = list(map(decode, texts))
    return np.array(texts, dtype=object).reshape(values.shape)
