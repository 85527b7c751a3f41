"""Arrays whose chunks are fetched and decoded whole."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cellpipes._kernels.read_ranges import Bytes, Numbers
from cellpipes._storage import codecs
from cellpipes._storage.arrays import Header, StoredArray, split_runs
from cellpipes._storage.checks import check_fits
from cellpipes._storage.matrix import Array, Rows

# Chunks are fetched in groups that decode to about this much, which bounds the scratch memory.
_GROUP_BYTES = 16 << 20


class ChunkSource(Protocol):
    stored_bytes: int | None

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        """Give the chunks as stored, None for an unwritten one, and the mask of steps that each skipped."""


class ChunkedArray(StoredArray):
    def __init__(self, header: Header, source: ChunkSource, steps: tuple[codecs.Step, ...]) -> None:
        check_fits(header.chunk_bytes, "one chunk", header.name)
        self.header = header
        self.unit_rows = min(header.chunks[0], max(1, header.shape[0]))
        self.stored_bytes = source.stored_bytes
        self._source = source
        self._steps = steps
        self._across = header.grid[1] if len(header.grid) == 2 else 1

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        header, across = self.header, self._across
        pieces = split_runs(starts, ends, header.chunks[0])
        edges = np.concatenate([[0], np.flatnonzero(np.diff(pieces[:, 0])) + 1, [len(pieces)]])
        numbers = (pieces[edges[:-1], :1] * across + np.arange(across)).ravel()
        # Each chunk's first and last piece.
        spans = np.stack([edges[:-1], edges[1:]], axis=1).repeat(across, axis=0)
        target = out.reshape(len(out), -1).view(np.uint8)
        group = max(1, _GROUP_BYTES // header.chunk_bytes)
        for first in range(0, len(numbers), group):
            part = slice(first, first + group)
            chunks, masks = self._source.fetch(numbers[part])
            for number, chunk, mask, (low, high) in zip(
                numbers[part].tolist(), chunks, masks.tolist(), spans[part].tolist(), strict=True
            ):
                self._place(number, chunk, mask, pieces[low:high], target)

    def _place(self, number: int, chunk: Bytes | None, mask: int, pieces: Numbers, target: Bytes) -> None:
        header = self.header
        height = header.chunks[0]
        width = header.chunk_bytes // height
        if chunk is None:
            values = np.broadcast_to(
                np.tile(header.fill_bytes, width // header.dtype.itemsize), (height, width)
            )
        else:
            try:
                values = codecs.decode(chunk, self._steps, header.chunk_bytes, mask).reshape(height, width)
            except Exception as error:
                raise ValueError(f"Chunk {number} of {header.name} is corrupt: {error}") from error
        left = number % self._across * width
        target = target[:, left : left + width]
        for _, low, row, length in pieces.tolist():
            target[row : row + length] = values[low : low + length, : target.shape[1]]
