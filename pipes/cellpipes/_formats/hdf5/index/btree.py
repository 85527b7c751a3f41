"""The version 1 B-tree: the index of every chunked dataset, unless a writer asks for a newer format."""

from functools import partial

import numpy as np

from cellpipes._formats.hdf5.index.blocks import Block, Contents
from cellpipes._matrix.arrays import Header
from cellpipes._types import Bytes

# The signature with the type of node, the level, the number of entries, and two siblings' addresses.
_SIGNATURE, _HEAD_BYTES = b"TREE\x01", 24
# What a node has room for by default.
_USUAL_ENTRIES = 64


def root_node(header: Header, address: int, count: int) -> Block:
    return _node(header, None, 0, count, address, _USUAL_ENTRIES)


def _entry_type(header: Header) -> np.dtype[np.void]:
    # The corner has one more axis than the array, for the bytes of a value.
    corner = ("corner", "<i8", len(header.shape) + 1)
    return np.dtype([("size", "<u4"), ("mask", "<u4"), corner, ("address", "<i8")])


def _node(header: Header, level: int | None, first: int, stop: int, address: int, entries: int) -> Block:
    size = _HEAD_BYTES + entries * _entry_type(header).itemsize
    return Block(first, stop, address, size, partial(_parse, header, level))


def _parse(header: Header, expected_level: int | None, node: Block, stored: Bytes) -> Contents:
    head, entry = stored[:_HEAD_BYTES].tobytes(), _entry_type(header)
    if len(head) < _HEAD_BYTES or not head.startswith(_SIGNATURE) or expected_level not in (None, head[5]):
        raise ValueError(f"there is no node at byte {node.address:,}.")
    level, count = head[5], int.from_bytes(head[6:8], "little")
    if _HEAD_BYTES + count * entry.itemsize > node.size:
        return Contents(children=[_node(header, level, node.first, node.stop, node.address, count)])
    entries = np.frombuffer(stored, entry, count, _HEAD_BYTES)
    places, within = np.divmod(entries["corner"][:, :-1], header.chunks)
    numbers = np.ravel_multi_index(tuple(places.T), header.grid)
    if within.any() or np.any(np.diff(numbers) <= 0):
        raise ValueError(f"the node at byte {node.address:,} is out of order.")
    if level == 0:
        return Contents(np.stack([numbers, entries["address"], entries["size"], entries["mask"]], axis=1))
    # An entry's corner is where its child's range starts.
    edges = [node.first, *numbers[1:].tolist(), node.stop]
    return Contents(
        children=[
            _node(header, level - 1, edges[i], edges[i + 1], address, _USUAL_ENTRIES)
            for i, address in enumerate(entries["address"].tolist())
        ]
    )
