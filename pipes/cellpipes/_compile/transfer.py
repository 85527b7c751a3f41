"""The route by which rows cross packed to a device, and batches are made there.

`PackStage` writes a job's labels and rows into one shipment, and `SendStage` copies that. `DecodeStage`
launches the kernels for several batches when the loop asks for the first of them, and hands out views. Until
then, a batch is its shipment and a number.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from cellpipes._cache.matrices import ANY_GPU, as_cache
from cellpipes._compile.fused import batches_from, recipes_after, untouched_recipes
from cellpipes._engine.stage import InFlight, Job, Stage, replace_values, shared_among
from cellpipes._matrix.matrix import RowSpans
from cellpipes._packed.codec import most_bytes
from cellpipes._packed.rows import (
    PAIR_BYTES,
    Arrival,
    PackedRows,
    Shipment,
    ShipmentWriter,
    ShippedRows,
    lengths,
    pack,
)
from cellpipes._packed.torch_decoder import DeviceRows
from cellpipes._rowpass.numba_pass import unpack
from cellpipes._rowpass.operations import PerCell, before_densify, part_of, per_cell_sources
from cellpipes._rowpass.plan import RowPass, plan_pass
from cellpipes._rowpass.transforms import run_checked
from cellpipes._rowpass.triton_pass import TORCH_BYTES, DevicePass, plan_device_pass
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import MoveStage, PinningStage, PinStage, cuda_index
from cellpipes._stages.readers import CellReader, ReadRequest, numbers_from_labels, slices
from cellpipes._stages.schema import JoinableStage
from cellpipes._stages.transforms import DensifyStage, MatrixStage
from cellpipes._types import Array, Rows
from cellpipes._values.canonical import CSRArrays, canonical
from cellpipes._values.csr import CSR, split_evenly
from cellpipes._values.streams import Upload
from cellpipes._values.tensors import output_allocator, output_tensor, split

# Larger than for batches on the host: many threads read at once here, and each read takes the GIL.
_PACK_SLICE_BYTES = 8 << 20
# Counts take a little over 2 bytes each. The buffer grows if the values turn out to be something else.
_EXPECTED_BYTES_PER_VALUE = 2.25
# The device memory for batches that are made at once. Work of this size outweighs the cost of launching it.
_LAUNCH_BYTES = 256 << 20
_NO_CHANGE = contextlib.nullcontext()


class Load(NamedTuple):
    """Rows that cross packed: a stored matrix's, or what a pass on the host makes of them."""

    source: str
    host_pass: RowPass | None = None


def takes_packed_rows(device: torch.device) -> bool:
    return device.type == "cuda"


def find_device_route(reader: CellReader, stages: Sequence[Stage]) -> tuple[torch.device, int] | None:
    """Return the device on which the batches are made, if any, and how many of the stages that takes in."""
    device, count = reader.device, 0
    if device == ANY_GPU:
        targets = (stage.device for stage in stages if isinstance(stage, MoveStage))
        device = next((target for target in targets if target.type == "cuda"), device)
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
        load = Load(source)
        plan = plan_device_pass(operations, matrix.shape[1], matrix.dtype, not matrix.is_sparse)
        early = before_densify(operations)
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


@dataclass(frozen=True, eq=False, repr=False)
class PackStage(PinningStage):
    reader: CellReader
    loads: Sequence[Load]
    # For each load: the totals by which the device will divide it.
    totals: Sequence[Sequence[PerCell]]
    # The stages whose seeds the device needs.
    joined: Sequence[JoinableStage]
    names: tuple[str, ...]

    name = "read"

    def device_index(self) -> int | None:
        return None  # `SendStage` knows it.

    def run(self, job: Job, resources: Resources) -> Job:
        began, resources = time.perf_counter(), self.with_pinning(resources)
        read = self.reader.prepare(job)
        requests = [read.requests[load.source] for load in self.loads]
        plans = list(map(self._plan, self.loads, requests))
        seeds = np.array([stage.seed(item.info) for stage in self.joined for item in job], np.int64)
        expected = sum(values.nbytes + PAIR_BYTES for values in (seeds, *read.labels.values()))
        expected += sum(PAIR_BYTES * (len(request.rows) + 2) for request in requests)
        writer = ShipmentWriter(
            expected + sum(plan.expected_bytes for plan in plans), output_allocator(resources)
        )
        for key, values in read.labels.items():
            writer.add_label(key, values, read.bounds_of(len(values)))
        for load, plan, request, totals in zip(self.loads, plans, requests, self.totals, strict=True):
            cache = as_cache(self.reader.matrices[load.source])
            if cache and plan.slots is not None:
                rows = cache.ship(plan.slots, writer, resources.device_index, request.cached.get(load.source))
            else:
                rows = self._pack(load, plan, request, read.labels, writer, resources._replace(pins=False))
            if totals:
                numbers = numbers_from_labels(totals, read.labels, len(request.rows))
                rows = rows._replace(known=rows.known.with_totals(numbers.values()))
            if request.padding is not None:
                rows = rows._replace(sizes=rows.sizes * ~request.padding)
            writer.add_table(rows, read.bounds_of(len(request.rows)))
        batches = zip(itertools.repeat(writer.finish(seeds)), range(len(job)))
        return replace_values(job, batches, shared_among(self.names, time.perf_counter() - began))

    def _plan(self, load: Load, request: ReadRequest) -> _Plan:
        matrix, n_rows = self.reader.matrices[load.source], len(request.rows)
        if (cache := as_cache(matrix)) and load.host_pass is None:
            slots = cache.slots(request.rows)
            return _Plan(cache.bytes_to_ship(slots), slots)
        window = request.cached.get(load.source)
        if isinstance(window, RowSpans):
            sizes = window.ends - window.starts
        else:
            sizes = window.sizes if isinstance(window, PackedRows) else matrix.row_sizes(request.rows)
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

    def _pack(
        self,
        load: Load,
        plan: _Plan,
        request: ReadRequest,
        labels: Mapping[str, Array],
        writer: ShipmentWriter,
        resources: Resources,
    ) -> ShippedRows:
        matrix, steps = self.reader.matrices[load.source], plan.steps
        offsets, sizes = np.full(len(request.rows) + 1, writer.end), np.empty(len(request.rows), np.int64)
        numbers = numbers_from_labels(load.host_pass.per_cell if load.host_pass else (), labels, len(sizes))
        for number, (some, most) in enumerate(steps):
            rows = self.reader.rows(load.source, request.part(some), resources.allocate)
            width = matrix.shape[1]
            if load.host_pass is not None:
                made = run_checked(load.host_pass, rows, matrix.name, resources, part_of(numbers, some))
                assert isinstance(made, CSRArrays)
                if isinstance(rows, RowSpans) and made.data.dtype != load.host_pass.dtype:
                    canonical(rows, width, matrix.name, resources)  # Raises: sums of repeats do not fit.
                rows, width = made.spans(), load.host_pass.widths[-1]
            if isinstance(rows, PackedRows):  # From a window, which does not tell where each row ends.
                rows = unpack(rows, width, resources).spans()
            if isinstance(rows, RowSpans) and matrix.guesses_sizes:
                n_values = int((rows.ends - rows.starts).sum())
                most = most_bytes(len(rows.starts), n_values, width, rows.data.itemsize)
            writer.make_room(most, sum(later for _, later in steps[number + 1 :]))
            own = offsets[some.start : some.stop + 1]
            sizes[some] = pack(rows, width, matrix.name, resources, own, writer.buffer)
            writer.end = int(own[-1])
        return writer.keep_rows(offsets, sizes, (load.host_pass or matrix).dtype)


@dataclass(frozen=True, eq=False, repr=False)
class SendStage(PinningStage):
    device: torch.device
    # The source's matrices, which come first in a batch.
    stored_keys: tuple[str, ...]
    names: tuple[str, ...]

    name = "to"
    chooses_device = True

    def device_index(self) -> int | None:
        return cuda_index(self.device)

    def run(self, job: Job, resources: Resources) -> Job:
        began, resources = time.perf_counter(), self.with_pinning(resources)
        device = self.device
        if device.type == "cuda" and resources.device_index is not None:
            device = torch.device("cuda", resources.device_index)
        shipment: Shipment = job[0].value[0]
        host = output_tensor(shipment.buffer, resources)

        def send() -> Arrival:
            # The batches are begun here, on a thread, so that the training thread only adds their matrices.
            arrival = shipment.arrange(host.to(device, non_blocking=resources.pins))
            columns: dict[str, Sequence[object]] = dict.fromkeys(self.stored_keys, [None] * len(job))
            columns |= {key: split(whole, lengths(bounds)) for key, (whole, bounds) in arrival.labels.items()}
            arrival.waiting.update(enumerate(batches_from(columns)))
            return arrival

        upload = Upload(device, send, resident=[table.resident for table in shipment.tables])
        values = [(upload, item.value[1]) for item in job]
        return replace_values(job, values, shared_among(self.names, time.perf_counter() - began))


@dataclass(frozen=True, eq=False, repr=False)
class DecodeStage(Stage):
    # For each matrix of the batch: the number of its load, and how it is made from that.
    outputs: Mapping[str, tuple[int, DevicePass]]
    # The stages that follow, and that run with the kernels.
    joined: Sequence[JoinableStage]
    names: tuple[str, ...]

    name = "decode"
    moves_to_device = True

    def run(self, job: Job, resources: Resources) -> Job:
        [((upload, number), info, timings)] = job  # The iterating thread runs stages on one batch at a time.
        arrival: Arrival = upload.receive(Arrival.tensors)
        # Batches that were made on another stream are made again, since this one does not wait for that.
        if upload.is_shared or not arrival.launches or number in arrival.launches:
            began = time.perf_counter()
            # Triton launches on the current GPU. The later batches may be taken outside inference mode.
            with _current(arrival.copy.device), _outside_inference_mode():
                if not arrival.launches:
                    arrival.launches.update((each.start, each) for each in self._divide(arrival))
                self._launch(
                    arrival, range(number, number + 1) if upload.is_shared else arrival.launches[number]
                )
            timings += shared_among(self.names, time.perf_counter() - began)
        return [InFlight(arrival.waiting.pop(number), info, timings)]

    def _divide(self, arrival: Arrival) -> Iterator[range]:
        """Yield the batches to make at once: consecutive ones of one size, as far as memory allows."""
        most, stop = self._most_at_once(arrival.largest_rows()), 0
        for _, alike in itertools.groupby(lengths(arrival.tables[0].bounds)):
            start, stop = stop, stop + len(list(alike))
            yield from (range(first, min(first + most, stop)) for first in range(start, stop, most))

    def _most_at_once(self, rows: Sequence[DeviceRows]) -> int:
        keys, needed = [stage.key for stage in self.joined], 1
        for key, (load, plan) in self.outputs.items():
            if plan.needs_checks(rows[load]):
                return 1  # An error must not come before the batches that have none.
            needed += plan.working_bytes(rows[load], is_final=key not in keys)
        for stage in self.joined:
            needed = max(needed, TORCH_BYTES * stage.entries_per_row * max(each.n_rows for each in rows))
        return max(_LAUNCH_BYTES // needed, 1)

    @functools.cached_property
    def _reads_labels(self) -> bool:
        return any(per_cell_sources(plan.operations) for _, plan in self.outputs.values())

    def _launch(self, arrival: Arrival, batches: range) -> None:
        rows, labels = arrival.rows_of(batches), arrival.labels_of(batches) if self._reads_labels else {}
        made, loads, widths = {}, {}, dict[str, list[int]]()
        for key, (load, plan) in self.outputs.items():
            made[key], loads[key] = plan.run(rows[load], labels), load
        for number, stage in enumerate(self.joined):
            changes = stage.run_joined(made, arrival.seeds_of(batches, number), widths)
            made |= changes
            loads |= dict.fromkeys(changes, loads[stage.key])
        for key, whole in made.items():
            parts: Sequence[object]
            if len(batches) == 1:
                parts = [whole]
            elif isinstance(whole, CSR):
                before = arrival.tables[loads[key]].before[batches.start : batches.stop + 1]
                parts = split_evenly(whole, lengths(before))
            else:
                parts = _cut(whole, len(batches), widths.get(key))
            for number, part in enumerate(parts, batches.start):
                arrival.waiting[number][key] = part


def _cut(whole: torch.Tensor, count: int, widths: list[int] | None) -> Sequence[torch.Tensor]:
    """Return each batch's part of a dense result, with its own number of columns if `widths` has that."""
    parts = split(whole, [whole.shape[0] // count] * count)
    if widths is None:
        return parts
    # Contiguous, since models call `view` on their inputs.
    return [part[:, :width].contiguous() for part, width in zip(parts, widths, strict=True)]


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device.index) if device.type == "cuda" else _NO_CHANGE


def _outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NO_CHANGE
