"""The first stage on the way to a device: a job's labels and packed rows, written once into one buffer."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cellpipes._cache.matrices import DeviceCache, PackedMatrix
from cellpipes._engine.stage import Job, replace_values, shared_among
from cellpipes._kernels.packing import ALIGNMENT, most_bytes
from cellpipes._matrix.matrix import RowSpans
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.per_cell import numbers_from_labels
from cellpipes._stages.readers import CellReader, ReadRequest, slices
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.canonical import CSRArrays, canonical
from cellpipes._values.device_rows import write_table
from cellpipes._values.operations import PerCell
from cellpipes._values.packed import PackedRows, pack, range_of_packed
from cellpipes._values.ranges import ValueRange
from cellpipes._values.row_pass import RowPass
from cellpipes._values.tensors import output_allocator
from cellpipes._values.transforms import run_checked

_BYTE = np.dtype(np.uint8)
# Larger than for batches on the host: many threads read at once here, and each read takes the GIL.
_SLICE_BYTES = 8 << 20
# Counts take a little over 2 bytes each. The buffer grows if the values turn out to be something else.
_EXPECTED_BYTES_PER_VALUE = 2.25


class Load(NamedTuple):
    """Rows that cross packed: a stored matrix's, or what a pass on the host makes of them."""

    source: str
    host_pass: RowPass | None = None


class _Plan(NamedTuple):
    """How to write a load, and the bytes to expect."""

    expected_bytes: float
    # For rows that a cache has packed already: their places in it.
    slots: Rows | None = None
    # For other rows: the slices in which to read them, each with a bound on its packed bytes.
    steps: Sequence[tuple[slice, int]] = ()


class PackedJob(NamedTuple):
    """`buffer` holds the labels, then a table for each load, then the loads' rows."""

    buffer: Array
    # The first and last byte of each, its type, and the batches' bounds in it.
    labels: dict[str, tuple[int, int, np.dtype[Any], list[int]]]
    # For each load: its table's first pair, the batches' bounds, and the values before each of those.
    tables: list[tuple[int, list[int], list[int]]]
    # For each load: the range of its values, from which the device's work is proved safe without a wait.
    known: list[ValueRange | None]


def aligned(n_bytes: float) -> int:
    return -(-int(n_bytes) // (2 * ALIGNMENT)) * 2 * ALIGNMENT  # A table's pairs have 16 bytes.


def _table_bytes(request: ReadRequest) -> int:
    return 16 * (len(request.rows) + 1)


class _Writer:
    """A buffer that is filled from the front, and moves to a larger one if it must."""

    def __init__(self, expected_bytes: float, allocate: Allocate) -> None:
        self._allocate, self.end = allocate, 0
        self.buffer = allocate((aligned(expected_bytes),), _BYTE)

    def make_room(self, n_bytes: int, in_all: int) -> None:
        """Have `n_bytes` free. If that takes a new buffer, have `in_all` free."""
        if self.end + n_bytes > len(self.buffer):
            old, self.buffer = self.buffer, self._allocate((aligned(self.end + in_all),), _BYTE)
            self.buffer[: self.end] = old[: self.end]


@dataclass(frozen=True, eq=False, repr=False)
class PackStage(PinningStage):
    reader: CellReader
    loads: Sequence[Load]
    names: tuple[str, ...]
    # For each load: the totals by which the device will divide it.
    totals: Sequence[Sequence[PerCell]]

    name = "read"

    def device_index(self) -> int | None:
        return None  # `SendStage` knows it.

    def run(self, job: Job, resources: Resources) -> Job:
        began, resources = time.perf_counter(), self.with_pinning(resources)
        read = self.reader.prepare(job)
        labels, places, end = read.labels, {}, 0
        for key, values in labels.items():
            places[key] = (end, end + values.nbytes, values.dtype, read.bounds_of(len(values)))
            end = aligned(end + values.nbytes)
        requests = [read.requests[load.source] for load in self.loads]
        head = end + sum(map(_table_bytes, requests))
        plans = list(map(self._plan, self.loads, requests))
        writer = _Writer(head + sum(plan.expected_bytes for plan in plans), output_allocator(resources))
        writer.end, tables, known = head, [], []
        for key, values in labels.items():
            writer.buffer[places[key][0] : places[key][1]] = values.view(_BYTE)
        for load, plan, request, totals in zip(self.loads, plans, requests, self.totals, strict=True):
            starts, sizes = self._write(load, plan, request, labels, writer, resources._replace(pins=False))
            values_range = self._range(load, starts, sizes, writer)
            if values_range and totals:
                values_range = values_range.with_totals(
                    numbers_from_labels(totals, labels, len(sizes)).values()
                )
            known.append(values_range)
            table = writer.buffer[end : end + _table_bytes(request)].view(np.int64).reshape(-1, 2)
            write_table(starts, sizes if request.padding is None else sizes * ~request.padding, table)
            bounds = read.bounds_of(len(request.rows))
            tables.append((end // 16, bounds, table[bounds, 1].tolist()))
            end += table.nbytes
        shipment = PackedJob(writer.buffer[: writer.end], places, tables, known)
        return replace_values(
            job,
            [(shipment, number) for number in range(len(job))],
            shared_among(self.names, time.perf_counter() - began),
        )

    def _range(self, load: Load, starts: Rows, sizes: Array, writer: _Writer) -> ValueRange | None:
        """Return the range of the load that has just been written."""
        matrix = self.reader.matrices[load.source]
        if isinstance(matrix, DeviceCache):
            return matrix.known
        dtype = (load.host_pass or matrix).dtype
        return range_of_packed(np.append(starts, writer.end), sizes, writer.buffer, dtype)

    def _plan(self, load: Load, request: ReadRequest) -> _Plan:
        matrix, n_rows = self.reader.matrices[load.source], len(request.rows)
        if isinstance(matrix, PackedMatrix) and load.host_pass is None:
            slots = matrix.slots(request.rows)
            is_resident = isinstance(matrix, DeviceCache)
            return _Plan(
                0 if is_resident else int(matrix.directory.n_bytes[slots].sum(dtype=np.int64)), slots
            )
        window = request.cached.get(load.source)
        sizes = (
            window.ends - window.starts if isinstance(window, RowSpans) else matrix.row_sizes(request.rows)
        )
        width, dtype = matrix.shape[1], matrix.dtype
        if load.host_pass is not None:
            width, dtype = load.host_pass.widths[-1], load.host_pass.dtype
        length = self.reader.slice_length(load.source, request, _SLICE_BYTES) or max(n_rows, 1)
        steps = [
            (some, most_bytes(some.stop - some.start, int(sizes[some].sum()), width, dtype.itemsize))
            for some in slices(slice(0, n_rows), length)
        ]
        if len(steps) < 2:
            return _Plan(sum(most for _, most in steps), steps=steps)
        return _Plan(steps[0][1] + _EXPECTED_BYTES_PER_VALUE * int(sizes.sum()), steps=steps)

    def _write(
        self,
        load: Load,
        plan: _Plan,
        request: ReadRequest,
        labels: Mapping[str, Array],
        writer: _Writer,
        resources: Resources,
    ) -> tuple[Rows, Array]:
        """Append a load's rows, unless the device has them. Return where each starts, and its values."""
        matrix, (_, slots, steps) = self.reader.matrices[load.source], plan
        if isinstance(matrix, PackedMatrix) and slots is not None:
            if isinstance(matrix, DeviceCache):
                return matrix.directory.starts.take(slots), matrix.directory.sizes.take(slots)
            offsets = matrix.offsets(slots, writer.end)
            writer.make_room(offsets[-1] - offsets[0], offsets[-1] - offsets[0])
            matrix.copy_into(slots, offsets, writer.buffer)
            writer.end = int(offsets[-1])
            return offsets[:-1], matrix.directory.sizes.take(slots)
        offsets, sizes = np.full(len(request.rows) + 1, writer.end), np.empty(len(request.rows), np.int64)
        numbers = numbers_from_labels(load.host_pass.per_cell if load.host_pass else (), labels, len(sizes))
        for number, (some, most) in enumerate(steps):
            rows = self.reader.rows(load.source, request.part(some), resources.allocate)
            width = matrix.shape[1]
            if load.host_pass is not None:
                own_numbers = {source: values[some] for source, values in numbers.items()}
                made = run_checked(load.host_pass, rows, matrix.name, resources, own_numbers)
                assert isinstance(made, CSRArrays)
                if isinstance(rows, RowSpans) and made.data.dtype != load.host_pass.dtype:
                    canonical(rows, width, matrix.name, resources)  # Raises: sums of repeats do not fit.
                rows, width = made.spans(), load.host_pass.widths[-1]
            assert not isinstance(rows, PackedRows)  # With no pass to run, those were copied above.
            if isinstance(rows, RowSpans) and matrix.guesses_sizes:
                n_values = int((rows.ends - rows.starts).sum())
                most = most_bytes(len(rows.starts), n_values, width, rows.data.itemsize)
            writer.make_room(most, most + sum(later for _, later in steps[number + 1 :]))
            own = offsets[some.start : some.stop + 1]
            sizes[some] = pack(rows, width, matrix.name, resources, own, writer.buffer)
            writer.end = int(own[-1])
        return offsets[:-1], sizes
