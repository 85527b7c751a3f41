"""Pack rows on the host, and ship them to a device. `codec.py` describes their bytes.

A shipment is one buffer with the labels and the rows of several batches, so that they cross in one copy.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._kernels.gather import stored_columns, stored_values
from cellpipes._matrix.matrix import RowSpans, index_dtype, nonzero_spans
from cellpipes._packed import codec
from cellpipes._packed.torch_decoder import DeviceRows
from cellpipes._runtime.resources import Resources
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.canonical import canonical
from cellpipes._values.ranges import ValueRange
from cellpipes._values.tensors import TORCH_TYPES

BYTE = np.dtype(np.uint8)
# The size of one row's entry in a `row_table`. Each part of a shipment starts at a multiple of this.
PAIR_BYTES = 16


class PackedRows(NamedTuple):
    """Row `i` begins at the byte `starts[i]` of `buffer`, and has `sizes[i]` values."""

    starts: Rows
    sizes: Rows
    buffer: Array
    dtype: np.dtype[Any]

    def part(self, some: slice) -> "PackedRows":
        return self._replace(starts=self.starts[some], sizes=self.sizes[some])


def pack(
    rows: RowSpans | Array, width: int, name: str, resources: Resources, offsets: Rows, buffer: Array
) -> Rows:
    """Pack rows into `buffer` from the byte `offsets[0]` on, and write where each ends to the other offsets.

    `buffer` needs room for `codec.most_bytes`. Return each row's number of values.
    """
    spans = rows if isinstance(rows, RowSpans) else nonzero_spans(rows)
    sizes, dtype = spans.ends - spans.starts, spans.data.dtype
    if codec.most_bytes(len(sizes), int(sizes.sum()), width, dtype.itemsize) > len(buffer) - offsets[0]:
        raise RuntimeError(f"{name} changed while it was being read. Open it again.")
    # Counts are told from other values as floats. An integer that a float32 rounds is too large for one.
    exact, bits = dtype if dtype.kind == "f" else np.dtype(np.float32), np.dtype(f"u{dtype.itemsize}")
    longest = int(sizes.max(initial=0))
    spare = np.empty(longest, index_dtype(width)), np.empty(longest, exact)

    def try_packing(starts: Rows, sizes: Rows, indices: Array, data: Array) -> bool:
        stored = stored_columns(indices, spare[0].dtype), stored_values(data, exact)
        source = starts, sizes, *stored, stored[1][0].view(bits), width
        return not codec.pack_rows(*source, *spare, offsets, *views(buffer, bits))

    if not try_packing(spans.starts, sizes, spans.indices, spans.data):
        indptr, indices, data = canonical(spans, width, name, resources)
        sizes = np.diff(indptr)
        try_packing(indptr[:-1], sizes, indices, data)
    return sizes


def pack_apart(
    rows: RowSpans | Array, width: int, name: str, resources: Resources
) -> tuple[Rows, Rows, Array]:
    """Pack rows into a buffer of their own. Return their offsets, their numbers of values, and the buffer."""
    spans = rows if isinstance(rows, RowSpans) else nonzero_spans(rows)
    n_rows, n_values = len(spans.starts), int((spans.ends - spans.starts).sum())
    buffer = resources.allocate((codec.most_bytes(n_rows, n_values, width, spans.data.itemsize),), BYTE)
    offsets = np.zeros(n_rows + 1, np.int64)
    return offsets, pack(spans, width, name, resources, offsets, buffer), buffer[: offsets[-1]]


def views(buffer: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """Return packed bytes as the kernels take them: as words, gaps and escaped values."""
    return buffer.view(np.uint16), buffer.view(np.uint32), buffer.view(dtype)


def range_of_packed(offsets: Rows, sizes: Array, buffer: Array, dtype: np.dtype[Any]) -> ValueRange:
    """Return bounds on the values of rows that lie end to end. For counts it reads only the rows' headers."""
    _, gaps, escaped = views(buffer, dtype)
    return ValueRange.found_by(lambda found: codec.widen_range_of_rows(offsets, sizes, gaps, escaped, found))


def row_table(starts: Rows, sizes: Array) -> Rows:
    """Return each row's first byte and the number of values before it, and last the total, as pairs."""
    table = np.zeros((len(starts) + 1, 2), np.int64)
    table[:-1, 0] = starts
    np.cumsum(sizes, dtype=np.int64, out=table[1:, 1])
    return table


class ShippedRows(NamedTuple):
    """Where a device will find some rows: in the shipment, unless it holds them already in `resident`."""

    starts: Rows
    sizes: Array
    # From this the device's work is proved safe without a wait.
    known: ValueRange
    resident: torch.Tensor | None = None


class _Table(NamedTuple):
    """A `row_table` in a shipment: its first pair, the batches' bounds, and the values before each bound."""

    first: int
    bounds: list[int]
    before: list[int]
    known: ValueRange
    resident: torch.Tensor | None


class Arrival(NamedTuple):
    """A shipment on its device."""

    copy: torch.Tensor
    # The same bytes, as int64.
    numbers: torch.Tensor
    # All of each label, and the batches' bounds in it.
    labels: dict[str, tuple[torch.Tensor, list[int]]]
    tables: list[_Table]
    first_seed: int
    # The batches whose matrices are made at once, by the number of the first.
    launches: dict[int, range]
    # The batches that are not due yet, by number. They have their labels from the start.
    waiting: dict[int, Any]

    def tensors(self) -> list[torch.Tensor]:
        """Return every tensor that was made on arrival."""
        return [self.copy, *(column for column, _ in self.labels.values())]

    def labels_of(self, batches: range) -> dict[str, torch.Tensor]:
        """Return the labels of consecutive batches, end to end."""
        start, stop = batches.start, batches.stop
        return {key: column[bounds[start] : bounds[stop]] for key, (column, bounds) in self.labels.items()}

    def rows_of(self, batches: range) -> list[DeviceRows]:
        """Return each table's rows of consecutive batches, end to end."""
        start, stop = batches.start, batches.stop
        return [
            DeviceRows(
                self.copy if resident is None else resident,
                self.numbers,
                first + bounds[start],
                bounds[stop] - bounds[start],
                before[stop] - before[start],
                known,
            )
            for first, bounds, before, known, resident in self.tables
        ]

    def largest_rows(self) -> list[DeviceRows]:
        """Return for each table rows that have the sizes of its largest batch."""
        return [
            rows._replace(n_rows=max(lengths(table.bounds)), n_values=max(lengths(table.before)))
            for rows, table in zip(self.rows_of(range(1)), self.tables, strict=True)
        ]

    def seeds_of(self, batches: range, stage: int) -> torch.Tensor:
        first = self.first_seed + stage * (len(self.tables[0].bounds) - 1)
        return self.numbers[first + batches.start : first + batches.stop]


class Shipment(NamedTuple):
    buffer: Array
    # The bytes of each label, its type, and the batches' bounds in it.
    labels: dict[str, tuple[slice, np.dtype[Any], list[int]]]
    tables: list[_Table]
    # The place among its int64 of a table that has a seed for each random stage and each batch.
    first_seed: int

    def arrange(self, copy: torch.Tensor) -> Arrival:
        """Find the parts in the buffer's `copy` on the device."""
        # Each label is copied, or a user who keeps each batch's index would keep all the rows too.
        labels = {
            key: (copy[place].view(TORCH_TYPES[dtype]).clone(), bounds)
            for key, (place, dtype, bounds) in self.labels.items()
        }
        return Arrival(copy, copy.view(torch.int64), labels, self.tables, self.first_seed, {}, {})


class ShipmentWriter:
    """Fills a buffer up to `end`, and moves to a larger one if it must."""

    def __init__(self, expected_bytes: float, allocate: Allocate) -> None:
        self.buffer, self.end = allocate((_aligned(expected_bytes),), BYTE), 0
        self._allocate = allocate
        self._labels: dict[str, tuple[slice, np.dtype[Any], list[int]]] = {}
        self._tables: list[_Table] = []

    def make_room(self, n_bytes: int, later: int = 0) -> None:
        """Have `n_bytes` free. If that takes a new buffer, have `later` bytes more."""
        if self.end + n_bytes > len(self.buffer):
            old, self.buffer = self.buffer, self._allocate((_aligned(self.end + n_bytes + later),), BYTE)
            self.buffer[: self.end] = old[: self.end]

    def keep_rows(self, offsets: Rows, sizes: Array, dtype: np.dtype[Any]) -> ShippedRows:
        """Take note of rows that have been written from `end` on."""
        self.end = int(offsets[-1])
        return ShippedRows(offsets[:-1], sizes, range_of_packed(offsets, sizes, self.buffer, dtype))

    def add_label(self, key: str, values: Array, bounds: list[int]) -> None:
        self._labels[key] = self._append(values), values.dtype, bounds

    def add_table(self, rows: ShippedRows, bounds: list[int]) -> None:
        table = row_table(rows.starts, rows.sizes)
        first, before = self._append(table.reshape(-1)).start // PAIR_BYTES, table[bounds, 1].tolist()
        self._tables.append(_Table(first, bounds, before, rows.known, rows.resident))

    def finish(self, seeds: Rows) -> Shipment:
        first_seed = self._append(seeds).start // seeds.itemsize
        return Shipment(self.buffer[: self.end], self._labels, self._tables, first_seed)

    def _append(self, values: Array) -> slice:
        self.end = _aligned(self.end)
        self.make_room(values.nbytes)
        place = slice(self.end, self.end + values.nbytes)
        self.buffer[place], self.end = values.view(BYTE), _aligned(place.stop)
        return place


def _aligned(n_bytes: float) -> int:
    return -(-int(n_bytes) // PAIR_BYTES) * PAIR_BYTES


def lengths(bounds: list[int]) -> list[int]:
    return list(map(operator.sub, bounds[1:], bounds))
