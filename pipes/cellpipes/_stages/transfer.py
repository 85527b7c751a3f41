"""Make batches on a device, from one copy for a whole job.

`SendStage` copies what `PackStage` has written, and `DecodeStage` launches the kernels of each batch when the
loop asks for it. Between these stages, a batch is its job's data and its number within that.
"""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cellpipes._engine.stage import BatchInfo, Job, Stage, replace_values, shared_among
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage, cuda_index
from cellpipes._stages.pack import PackedJob
from cellpipes._values.batch import Batch
from cellpipes._values.device_pass import DevicePass
from cellpipes._values.device_rows import DeviceRows
from cellpipes._values.streams import Upload
from cellpipes._values.tensors import TORCH_TYPES, output_tensor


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
        for (first, bounds, before), held in zip(shipment.tables, self.resident, strict=True):
            packed = buffer if held is None else held
            loads.append(
                [
                    DeviceRows(packed, table, first + bounds[i], length, before[i + 1] - before[i])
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
