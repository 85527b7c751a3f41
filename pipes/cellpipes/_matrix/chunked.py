"""Arrays whose chunks are fetched and decoded whole."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cellpipes._kernels.decode_runs import decode_runs
from cellpipes._matrix import codecs
from cellpipes._matrix.arrays import Header, StoredArray, split_runs
from cellpipes._matrix.checks import check_fits
from cellpipes._matrix.native import native_decoder
from cellpipes._types import Array, Bytes, Numbers, Rows

# Chunks are fetched in groups that decode to about this much, which bounds the scratch memory.
_GROUP_BYTES = 16 << 20


class ChunkSource(Protocol):
    stored_bytes: int | None

    def fetch(self, numbers: Numbers) -> tuple[Sequence[Bytes | None], Numbers]:
        """Return the chunks as stored, None for an unwritten one, and a mask of the codecs each skipped."""


class ChunkedArray(StoredArray):
    def __init__(self, header: Header, source: ChunkSource, steps: tuple[codecs.Codec, ...]) -> None:
        check_fits(header.chunk_bytes, "one chunk", header.name)
        self.header = header
        self.unit_rows = min(header.chunks[0], max(1, header.shape[0]))
        self.stored_bytes = source.stored_bytes
        self._source = source
        self._codecs = steps
        self._across = header.grid[1] if len(header.grid) == 2 else 1
        # Of a chunk, in rows and bytes.
        self._shape = header.chunks[0], header.chunk_bytes // header.chunks[0]

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        self._read_across(starts, ends, range(self._across), out)

    def read_rectangle(self, rows: range, columns: range) -> Array:
        """Read some columns of a matrix's rows, and decode no chunk that lacks them."""
        width = self.header.chunks[1]
        across = range(columns.start // width, -(-columns.stop // width))
        left = across.start * width
        out = np.empty((len(rows), columns.stop - left), self.header.dtype)
        self._read_across(np.array([rows.start]), np.array([rows.stop]), across, out)
        return out[:, columns.start - left :]

    def _read_across(self, starts: Rows, ends: Rows, across: range, out: Array) -> None:
        """Read from these columns of chunks. `out` may end within the last."""
        header = self.header
        pieces = split_runs(starts, ends, header.chunks[0])
        edges = np.concatenate([[0], np.flatnonzero(np.diff(pieces[:, 0])) + 1, [len(pieces)]])
        numbers = (pieces[edges[:-1], :1] * self._across + np.arange(across.start, across.stop)).ravel()
        # As `decode_runs` takes them.
        table = np.zeros((len(numbers), 5), np.int64)
        table[:, 2] = (numbers % self._across - across.start) * self._shape[1]
        table[:, 3], table[:, 4] = edges[:-1].repeat(len(across)), edges[1:].repeat(len(across))
        target = out.reshape(len(out), -1).view(np.uint8)
        group = max(1, _GROUP_BYTES // header.chunk_bytes)
        for first in range(0, len(numbers), group):
            self._read_group(numbers[first : first + group], table[first : first + group], pieces, target)

    def _read_group(self, numbers: Numbers, table: Numbers, pieces: Numbers, target: Bytes) -> None:
        chunks, masks = self._source.fetch(numbers)
        left_over = np.arange(len(numbers))
        if decoder := native_decoder(self._codecs):
            table[:, :2] = [(0, 0) if chunk is None else (chunk.ctypes.data, len(chunk)) for chunk in chunks]
            table[masks != 0, 0] = 0
            left_over = left_over[~decode_runs(*decoder, self._shape, table, pieces, target)]
        # Unwritten, unusual and corrupt chunks.
        for i in left_over.tolist():
            values = self._decode(int(numbers[i]), chunks[i], int(masks[i]))
            left, first, last = table[i, 2:].tolist()
            columns = target[:, left : left + self._shape[1]]
            for _, low, row, length in pieces[first:last].tolist():
                columns[row : row + length] = values[low : low + length, : columns.shape[1]]

    def _decode(self, number: int, chunk: Bytes | None, mask: int) -> Bytes:
        header = self.header
        if chunk is None:
            return np.broadcast_to(np.resize(header.fill_bytes, self._shape[1]), self._shape)
        try:
            return codecs.decode(chunk, self._codecs, header.chunk_bytes, mask).reshape(self._shape)
        except Exception as error:
            raise ValueError(f"Chunk {number} of {header.name} is corrupt: {error}") from error
