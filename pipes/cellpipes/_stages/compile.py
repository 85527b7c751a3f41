"""The one place that decides which stages run as one, and where each runs."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from cellpipes._cache.matrices import DeviceCache
from cellpipes._engine.feed import Feed
from cellpipes._engine.stage import Compiled, Run, Stage
from cellpipes._stages.densify import DensifyStage
from cellpipes._stages.device import MoveStage, PinningStage, PinStage
from cellpipes._stages.fused import FusedStage, Recipe, recipes_after
from cellpipes._stages.pack import Load, PackStage
from cellpipes._stages.read import ReadStage
from cellpipes._stages.readers import CellReader
from cellpipes._stages.schema import DescribedFeed, Schema, schemas_along
from cellpipes._stages.transfer import DecodeStage, SendStage
from cellpipes._stages.transforms import MatrixStage
from cellpipes._values.device_pass import DevicePass, plan_device_pass
from cellpipes._values.operations import Densify
from cellpipes._values.row_pass import plan_pass

# Handing a job to a thread and back costs about 100 µs, so it should hold a few milliseconds of work.
_HOST_JOB_BYTES = 20_000_000
# Each worker holds several jobs in memory of its own.
_WORKER_JOB_BYTES = 4_200_000
# On the way to a device, the training thread competes for the GIL with many others. In decoded bytes.
_DEVICE_JOB_BYTES = 80 << 20
_MOST_BATCHES_IN_HOST_JOB, _MOST_BATCHES_IN_DEVICE_JOB = 16, 32
_MOST_ROWS_IN_DEVICE_CACHE_JOB = 1 << 16


def compile_pipe(feed: Feed | None, stages: Sequence[Stage], has_workers: bool) -> Compiled:
    """Return the runs that make the same batches as the feed's reader and `stages` would, one by one."""
    described = feed if isinstance(feed, DescribedFeed) else None
    schemas = schemas_along(described.schema if described else Schema(), stages)
    size = described.batch_size if described and schemas[0].matrices else None
    reader = feed.reader if feed else None
    if isinstance(reader, CellReader) and (route := find_device_route(reader, stages)):
        return _compile_for_device(reader, stages, schemas, size, *route, has_workers=has_workers)

    boundary = count_worker_stages(stages) if has_workers else len(stages)
    first = _fuse(reader, stages[:boundary], schemas)
    if has_workers:
        runs = _divide(_fuse(None, stages[boundary:], schemas[boundary:]), use_threads=True)
    else:
        # A user's source may hand out one buffer again and again, so nothing may be read ahead of its use.
        runs = _divide(first, use_threads=reader is not None and not reader.calls_user_code)
    names = [*_names(reader, stages[:boundary]), *(stage.name for stage in stages[boundary:])]

    # What is made on a device takes no room on the host.
    on_host = next((at for at, stage in enumerate(stages) if stage.moves_to_device), len(stages))
    batch_bytes = (
        None if size is None else int(size * max(each.row_bytes() for each in schemas[: on_host + 1]))
    )
    # Users' code in a worker may be slow, and a timeout counts for one batch of it.
    runs_user_code = has_workers and any(stage.calls_user_code for stage in first)
    count = (
        1
        if batch_bytes is None or runs_user_code
        else _batches_in(
            _WORKER_JOB_BYTES if has_workers else _HOST_JOB_BYTES, batch_bytes, _MOST_BATCHES_IN_HOST_JOB
        )
    )
    return Compiled(first if has_workers else None, runs, names, count, batch_bytes and count * batch_bytes)


def compile_reader(reader: CellReader) -> Sequence[Stage]:
    """Return the stages that read a batch and do nothing else to it."""
    if reader.device is None:
        return _fuse(reader, (), ())
    runs = _compile_for_device(reader, (), (), None, reader.device, 0, has_workers=False).runs
    return [stage for run in runs for stage in run.stages]


def count_worker_stages(stages: Sequence[Stage]) -> int:
    """Count the leading stages that workers run. Data crosses sparse unless a user's stage needs it dense."""
    end = next((place for place, stage in enumerate(stages) if stage.main_process_only), len(stages))
    needed = max((place + 1 for place in range(end) if stages[place].calls_user_code), default=0)
    return next((place for place in range(needed, end) if stages[place].grows_batch), end)


def _batches_in(job_size: int, batch_size: int, most: int = _MOST_BATCHES_IN_DEVICE_JOB) -> int:
    return min(max(job_size // max(batch_size, 1), 1), most)


def _is_row_stage(stage: Stage) -> bool:
    return isinstance(stage, MatrixStage | DensifyStage)


def _names(reader: Stage | None, stages: Sequence[Stage]) -> list[str]:
    """Return the keys of `stats().stage_seconds`. A densify that directly follows the read counts with it."""
    if isinstance(reader, CellReader) and stages and isinstance(stages[0], DensifyStage):
        return ["read+densify", *(stage.name for stage in stages[1:])]
    return [stage.name for stage in (*filter(None, [reader]), *stages)]


def _untouched(reader: CellReader) -> dict[str, Recipe]:
    return {key: Recipe(key, (), reader.name) for key in reader.matrices}


def _fuse(reader: Stage | None, stages: Sequence[Stage], schemas: Sequence[Schema]) -> tuple[Stage, ...]:
    """Turn each run of row stages into one stage. `schemas[i]` describes the batches before `stages[i]`."""
    fused: list[Stage] = []
    at = 0
    if isinstance(reader, CellReader):
        run = list(itertools.takewhile(_is_row_stage, stages))
        fused.append(
            ReadStage(
                reader, recipes_after(run, _untouched(reader)), (reader, *run), tuple(_names(reader, run))
            )
        )
        at = len(run)
    elif reader is not None:
        fused.append(reader)
    while at < len(stages):
        run = _next_run(stages[at:], schemas[at])
        if run:
            recipes = recipes_after(
                run, {key: Recipe(key, (), "densify") for key in _sure_matrices(schemas[at])}
            )
            changed = {key: recipe for key, recipe in recipes.items() if recipe.operations}
            fused.append(FusedStage(changed, run, tuple(stage.name for stage in run)))
        if not run or (isinstance(run[-1], DensifyStage) and not schemas[at].is_complete):
            # In a batch of unknown make, a densify has more to look for than the run's own matrices.
            fused.append(run[-1] if run else stages[at])
        at += len(run) or 1
    return _pinned_in_place(fused)


def _sure_matrices(schema: Schema) -> Sequence[str]:
    return list(schema.matrices) if schema.is_complete else ()


def _next_run(stages: Sequence[Stage], schema: Schema) -> list[Stage]:
    """Return the leading stages that fuse. After users' code, a densify may only end such a run."""
    if schema.is_complete:
        return list(itertools.takewhile(_is_row_stage, stages))
    run = list(itertools.takewhile(lambda stage: isinstance(stage, MatrixStage), stages))
    return run + [
        stage for stage in stages[len(run) : len(run) + 1] if run and isinstance(stage, DensifyStage)
    ]


def _pinned_in_place(stages: list[Stage]) -> tuple[Stage, ...]:
    """Let the stages just before a pin build their results in pinned memory, which spares it the copies."""
    placed: list[Stage] = []
    for stage in stages:
        if isinstance(stage, PinStage) and stage.pins_every_tensor:
            at = len(placed)
            while at and isinstance(earlier := placed[at - 1], PinningStage):
                placed[at - 1], at = replace(earlier, pinned=True), at - 1
            last = placed[-1] if placed else None
            if isinstance(last, ReadStage) and last.needs_one_pass and not stage.calls_user_code:
                continue
        placed.append(stage)
    return tuple(placed)


def _divide(stages: Sequence[Stage], *, use_threads: bool) -> list[Run]:
    """Group the training process's stages. Users' code and devices' queues need the iterating thread."""
    runs: list[Run] = []
    for stage in stages:
        use_threads &= not stage.moves_to_device
        place: Literal["threads", "inline", "device"] = "inline"
        if isinstance(stage, MoveStage):
            place = "device"
        elif use_threads and not stage.calls_user_code:
            place = "threads"
        earlier = runs.pop().stages if runs and runs[-1].place == place != "device" else ()
        runs.append(Run(place, (*earlier, stage)))
    return runs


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
                break  # Only the host checks that the values fit.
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
    for key, (source, operations, _) in recipes_after(stages, _untouched(reader)).items():
        matrix = reader.matrices[source]
        load, plan = (
            Load(source, None),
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


def _compile_for_device(
    reader: CellReader,
    stages: Sequence[Stage],
    schemas: Sequence[Schema],
    size: int | None,
    device: torch.device,
    count: int,
    *,
    has_workers: bool,
) -> Compiled:
    loads, outputs = plan_loads(reader, stages[:count])
    matrices = [reader.matrices[load.source] for load in loads]
    is_sharded = has_workers and reader.device is None
    # Workers never densify, so there the read has always been timed apart.
    names = [reader.name, *(stage.name for stage in stages)] if has_workers else _names(reader, stages)
    taken = names[: len(names) - len(stages[count:])]
    moving = tuple(name for name in taken if name == "to") or (names[0],)
    computing = tuple(name for name in taken[1:] if name not in ("pin", "to")) or moving

    pack = PackStage(reader, loads, (names[0],), pinned=not is_sharded)
    resident = [matrix.buffer if isinstance(matrix, DeviceCache) else None for matrix in matrices]
    send = SendStage(device, resident, moving, pinned=True)
    decode = DecodeStage(tuple(reader.matrices), outputs, computing)
    local = (send, decode, *_fuse(None, stages[count:], schemas[count:]))
    runs = _divide(local if is_sharded else (pack, *local), use_threads=True)
    if size is None or reader.device is not None:
        # With the rows on the device, a job is only its labels. Two at a time keep up, and spare the GIL.
        return Compiled(
            (pack,) if is_sharded else None,
            runs,
            names,
            _batches_in(_MOST_ROWS_IN_DEVICE_CACHE_JOB, size or 1),
        )
    batch_bytes = int(size * sum(matrix.read_profile.row_bytes for matrix in matrices))
    batches = _batches_in(_DEVICE_JOB_BYTES, batch_bytes)
    # Packed counts take a third of their decoded bytes, with room to spare.
    return Compiled((pack,) if is_sharded else None, runs, names, batches, batches * batch_bytes // 2)
