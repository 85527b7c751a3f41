"""Which pipes send packed rows to a device, and what those rows are."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from cellpipes._compile.fused import Recipe, recipes_after
from cellpipes._compile.pack import Load
from cellpipes._engine.stage import Stage
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.readers import CellReader
from cellpipes._stages.transforms import DensifyStage, MatrixStage
from cellpipes._values.device_pass import DevicePass, plan_device_pass
from cellpipes._values.operations import Densify
from cellpipes._values.plan_pass import plan_pass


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
