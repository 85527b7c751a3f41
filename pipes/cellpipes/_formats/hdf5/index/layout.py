"""Find the root of a dataset's chunk index in its object header, which h5py does not show."""

import math
import struct
from collections.abc import Iterator
from typing import BinaryIO

import h5py

from cellpipes._formats.hdf5.index import arrays, btree
from cellpipes._formats.hdf5.index.blocks import NOWHERE, Tree
from cellpipes._io.file import File
from cellpipes._matrix.arrays import Header

# Types of message.
_LAYOUT, _CONTINUATION = 0x08, 0x10
_CHUNKED = 2
# By the type of index: its root, and the bytes of its parameters in the message.
_ARRAYS = {3: (arrays.fixed_array, 1), 4: (arrays.extensible_array, 5)}


def find_tree(dataset: h5py.Dataset, header: Header, file: File) -> Tree | None:
    """Return the index, or None if it is empty or of a kind that is not read here."""
    options = dataset.file.id.get_create_plist()
    if options.get_sizes() != (8, 8):
        return None
    base = options.get_userblock()
    # Not `h5o.get_info`, which reads the whole index to measure it.
    address = h5py.h5g.get_objinfo(dataset.id).objno[0]
    with file.open() as stream:
        message = next((body for kind, body in _messages(stream, base, address) if kind == _LAYOUT), b"\0\0")
    version, kind = message[:2]
    if kind == _CHUNKED and version == 3:
        make_root, at = btree.root_node, 3
    elif kind == _CHUNKED and version in (4, 5):
        flags, axes, axis_bytes = message[2:5]
        at = 5 + axes * axis_bytes
        # A flag leaves partial chunks unfiltered. Room for more columns changes how chunks are numbered.
        if flags or message[at] not in _ARRAYS or dataset.maxshape[1:] != dataset.shape[1:]:
            return None
        make_root, parameter_bytes = _ARRAYS[message[at]]
        at += 1 + parameter_bytes
    else:
        return None
    (address,) = struct.unpack_from("<q", message, at)
    if address == NOWHERE:
        return None
    root = make_root(header, address, math.prod(header.grid))
    return Tree(file, header, root, base, dataset.id.get_create_plist().get_nfilters() > 0)


def _messages(stream: BinaryIO, base: int, address: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and body of each message of an object header. HDF5 has read it, so it is sound."""

    def read(start: int, size: int) -> bytes:
        stream.seek(base + start)
        return stream.read(size)

    prefix = read(address, 34)
    if is_version_2 := prefix.startswith(b"OHDR"):
        # The flags tell of optional fields: four times, two limits, and each message's place in order.
        flags = prefix[5]
        at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
        pieces = [(address + at + width, int.from_bytes(prefix[at : at + width], "little"))]
        head = struct.Struct("<BH3x" if flags & 0x04 else "<BHx")
    else:
        pieces, head = [(address + 16, int.from_bytes(prefix[8:12], "little"))], struct.Struct("<HH4x")
    while pieces:
        piece = read(*pieces.pop())
        while len(piece) >= head.size:
            kind, size = head.unpack_from(piece)
            body, piece = piece[head.size : head.size + size], piece[head.size + size :]
            if kind == _CONTINUATION:
                start, size = struct.unpack_from("<qq", body)
                # In version 2, a further piece has a signature and a checksum around it.
                pieces.append((start + 4, size - 8) if is_version_2 else (start, size))
            yield kind, body
