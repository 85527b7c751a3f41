"""Make batches on a device, from one copy for a whole job.

`SendStage` copies what `PackStage` has written, and `DecodeStage` launches the kernels of each batch when the
loop asks for it. Between these stages, a batch is its job's data and its number within that.

Which pipes send packed rows to a device, and what those rows are.

The first stage on the way to a device: a job's labels and packed rows, written once into one buffer.
"""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._cache.matrices import DeviceCache, PackedMatrix
from cellpipes._compile.fused import Recipe, recipes_after
from cellpipes._engine.stage import BatchInfo, Job, Stage, replace_values, shared_among
from cellpipes._matrix.matrix import RowSpans
from cellpipes._packed.codec import ALIGNMENT, most_bytes
from cellpipes._packed.rows import DeviceRows, PackedRows, pack, range_of_packed, write_table
from cellpipes._rowpass.operations import Densify, PerCell
from cellpipes._rowpass.plan import RowPass, plan_pass
from cellpipes._rowpass.transforms import run_checked
from cellpipes._rowpass.triton_pass import DevicePass, plan_device_pass
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import MoveStage, PinningStage, PinStage, cuda_index
from cellpipes._stages.readers import CellReader, ReadRequest, numbers_from_labels, slices
from cellpipes._stages.transforms import DensifyStage, MatrixStage
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.batch import Batch
from cellpipes._values.canonical import CSRArrays, canonical
from cellpipes._values.ranges import ValueRange
from cellpipes._values.streams import Upload
from cellpipes._values.tensors import TORCH_TYPES, output_allocator, output_tensor

_BYTE = np.dtype(np.uint8)
# Larger than for batches on the host: many threads read at once here, and each read takes the GIL.
_PACK_SLICE_BYTES = 8 << 20
# Counts take a little over 2 bytes each. The buffer grows if the values turn out to be something else.
_EXPECTED_BYTES_PER_VALUE = 2.25


class Load(NamedTuple):
    """Rows that cross packed: a stored matrix's, or what a pass on the host makes of them."""

    source: str
    host_pass: RowPass | None = None


def untouched_recipes(reader: CellReader) -> dict[str, Recipe]:
    """Return a recipe for each matrix as it is read."""
    return {key: Recipe(key, (), reader.name) for key in reader.matrices}


def takes_packed_rows(device: torch.device) -> bool:
    return device.type == "cuda"


def find_device_route(reader: CellReader, stages: Sequence[Stage]) -> tuple[torch.device, int] | None:
    """Return the device on which the batches are made, if any, and how many of the stages that takes in."""
    device, count = reader.device, 0
    for stage in stages:
        if isinstance(stage, MoveStage):
            if device is None and takes_packed_rows(stage.device):
                device = stage.device
            elif device is None or not _is_same(stage.device, device):
                break
        elif isinstance(stage, DensifyStage):
            if device is None and not stage.dtype.is_floating_point:
                break  # On a device, the check that the values fit would make the host wait.
        elif not (
            isinstance(stage, MatrixStage) or (isinstance(stage, PinStage) and not stage.calls_user_code)
        ):
            break
        count += 1
    # Whether uint64 values become integers or floats shows only on the host.
    is_plain = all(matrix.dtype != np.uint64 for matrix in reader.matrices.values())
    return (device, count) if device is not None and reader.matrices and (is_plain or reader.device) else None


def _is_same(asked: torch.device, device: torch.device) -> bool:
    if asked.type == device.type == "cuda" and asked.index is None and device.index is not None:
        return device.index == torch.cuda.current_device()
    return asked.type == device.type and asked.index in (None, device.index)


def plan_loads(
    reader: CellReader, stages: Sequence[Stage]
) -> tuple[list[Load], dict[str, tuple[int, DevicePass]]]:
    """Decide what crosses to the device, and how each matrix of a batch is made from that."""
    loads: list[Load] = []
    outputs = {}
    for key, (source, operations, _) in recipes_after(stages, untouched_recipes(reader)).items():
        matrix = reader.matrices[source]
        load, plan = (
            Load(source),
            plan_device_pass(operations, matrix.shape[1], matrix.dtype, not matrix.is_sparse),
        )
        early = tuple(itertools.takewhile(lambda operation: not isinstance(operation, Densify), operations))
        if plan.row_pass is None and early and reader.device is None:
            # The host must know the size of a sparse result, so it does that work itself, on its threads.
            host_pass = plan_pass(early, matrix.shape[1], matrix.dtype, False)
            load = Load(source, host_pass)
            plan = plan_device_pass(operations[len(early) :], host_pass.widths[-1], host_pass.dtype, False)
        if load not in loads:
            loads.append(load)
        outputs[key] = (loads.index(load), plan)
    return loads, outputs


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
        length = self.reader.slice_length(load.source, request, _PACK_SLICE_BYTES) or max(n_rows, 1)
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


class _Arrival(NamedTuple):
    # Every tensor that was made for these batches.
    tensors: list[torch.Tensor]
    # For each batch.
    labels: list[dict[str, torch.Tensor]]
    rows: list[tuple[DeviceRows, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class SendStage(PinningStage):
    device: torch.device
    # For each load: the packed rows that the device holds already, if it does.
    resident: Sequence[torch.Tensor | None]
    names: tuple[str, ...]

    name = "to"

    def device_index(self) -> int | None:
        return cuda_index(self.device)

    def run(self, job: Job, resources: Resources) -> Job:
        began, resources = time.perf_counter(), self.with_pinning(resources)
        device = self.device
        if device.type == "cuda" and resources.device_index is not None:
            device = torch.device("cuda", resources.device_index)
        shipment: PackedJob = job[0].value[0]
        host = output_tensor(shipment.buffer, resources)
        upload = Upload(
            device,
            lambda: self._arrange(shipment, host.to(device, non_blocking=resources.pins)),
            resident=self.resident,
        )
        values = [(upload, item.value[1]) for item in job]
        return replace_values(job, values, shared_among(self.names, time.perf_counter() - began))

    def _arrange(self, shipment: PackedJob, buffer: torch.Tensor) -> _Arrival:
        """Make every batch's views here, on a thread, so that the training thread need not."""
        # Copies of their own, or a user who keeps each batch's index would keep all the rows too.
        labels = [
            buffer[start:stop].view(TORCH_TYPES[dtype]).clone()
            for start, stop, dtype, _ in shipment.labels.values()
        ]
        # Unlike plain views these count their changes apart, so changing one batch upsets no other's graph.
        columns = [
            column.unsafe_split_with_sizes(_lengths(bounds))
            for column, (*_, bounds) in zip(labels, shipment.labels.values(), strict=True)
        ]
        table, loads = buffer.view(torch.int64), []
        for (first, bounds, before), held, known in zip(
            shipment.tables, self.resident, shipment.known, strict=True
        ):
            packed = buffer if held is None else held
            loads.append(
                [
                    DeviceRows(packed, table, first + bounds[i], length, before[i + 1] - before[i], known)
                    for i, length in enumerate(_lengths(bounds))
                ]
            )
        return _Arrival(
            [buffer, *labels],
            [dict(zip(shipment.labels, own, strict=True)) for own in zip(*columns, strict=True)],
            list(zip(*loads, strict=True)),
        )


def _lengths(bounds: list[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(bounds)]


def _tensors_of(arrival: _Arrival) -> list[torch.Tensor]:
    return arrival.tensors


@dataclass(frozen=True, eq=False, repr=False)
class DecodeStage(Stage):
    # The source's matrices, which come first in a batch.
    stored_keys: tuple[str, ...]
    # For each matrix of the batch: the number of its load, and how it is made from that.
    outputs: Mapping[str, tuple[int, DevicePass]]
    names: tuple[str, ...]

    name = "decode"
    moves_to_device = True

    def __call__(self, batch: tuple[Upload[_Arrival], int], info: BatchInfo, resources: Resources) -> Batch:
        upload, number = batch
        arrival = upload.receive(_tensors_of)
        rows, made = arrival.rows[number], Batch.fromkeys(self.stored_keys)
        made.update(arrival.labels[number])
        for key, (load, device_pass) in self.outputs.items():
            made[key] = device_pass.run(rows[load], arrival.labels[number])
        return made  # type: ignore[return-value]
