"""The one place that decides which stages run as one, and where each runs."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch

from cellpipes._compile.fused import FusedStage, MeasureStage, ReadStage, Recipe, recipes_after
from cellpipes._compile.transfer import DecodeStage, PackStage, SendStage, find_device_route, plan_loads
from cellpipes._engine.engine import Compiled, Run
from cellpipes._engine.stage import Stage
from cellpipes._rowpass.operations import Densify, PerCell, given_totals
from cellpipes._runtime.machine import require_batch_fits
from cellpipes._stages.device import MoveStage, PinningStage, PinStage
from cellpipes._stages.readers import CellReader, Reader
from cellpipes._stages.schema import DescribedFeed, JoinableStage, Schema, schemas_along
from cellpipes._stages.transforms import DensifyStage, MatrixStage

# A job costs up to a millisecond of Python and of waits for the GIL, so it should hold several of work.
_HOST_JOB_BYTES = 48_000_000
# Each worker holds several jobs in memory of its own.
_WORKER_JOB_BYTES = 4_200_000
# On the way to a device, the training thread competes for the GIL with many others. In decoded bytes.
_DEVICE_JOB_BYTES = 80 << 20
# A job's batches share one buffer and come together, so tiny ones are not gathered without limit.
_MOST_BATCHES_IN_HOST_JOB, _MOST_BATCHES_IN_DEVICE_JOB = 16, 32
_MOST_ROWS_IN_DEVICE_CACHE_JOB, _MOST_BATCHES_IN_DEVICE_CACHE_JOB = 1 << 16, 128


def compile_pipe(feed: DescribedFeed, stages: Sequence[Stage], has_workers: bool) -> Compiled:
    """Return the runs that make the same batches as the feed's reader and `stages` would, one by one."""
    reader, schemas = feed.reader, schemas_along(feed.schema, stages)
    size = feed.batch_size if feed.schema.matrices else None
    if isinstance(reader, CellReader) and (route := find_device_route(reader, stages)):
        return _compile_for_device(reader, stages, schemas, size, *route, has_workers=has_workers)

    boundary = count_worker_stages(stages) if has_workers else len(stages)
    first = _fuse(reader, stages[:boundary], schemas)
    if has_workers:
        later = _fuse(None, stages[boundary:], schemas[boundary:])
        runs = [Run("workers", first), *_divide(later, use_threads=True)]
    else:
        # A user's source may hand out one buffer again and again, so nothing may be read ahead of its use.
        runs = _divide(first, use_threads=reader is not None and not reader.calls_user_code)
    names = _stats_names(reader, stages)
    if size is None:
        return Compiled(runs or [Run("inline", ())], names)

    # What is made on a device takes no room on the host.
    on_host = next((at for at, stage in enumerate(stages) if stage.moves_to_device), len(stages))
    dense = [each for each in schemas[on_host].matrices.values() if not each.is_sparse]
    dense_bytes = size * sum(each.row_bytes * each.origin.rows_per_cell for each in dense)
    require_batch_fits(dense_bytes, "The dense matrices", "Take fewer cells, neighbours or features.")
    batch_bytes = int(size * max(each.row_bytes() for each in schemas[: on_host + 1]))
    job_bytes = _WORKER_JOB_BYTES if has_workers else _HOST_JOB_BYTES
    count = _batches_in(job_bytes, batch_bytes, _MOST_BATCHES_IN_HOST_JOB)
    if has_workers and any(stage.calls_user_code for stage in first):
        count = 1  # Users' code may be slow, and a worker's timeout counts for one batch of it.
    return Compiled(runs, names, count, count * batch_bytes)


def compile_reader(reader: Reader) -> Sequence[Stage]:
    """Return the stages that read a batch and do nothing else to it."""
    if not isinstance(reader, CellReader) or reader.device is None:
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


def _stats_names(reader: Stage | None, stages: Sequence[Stage]) -> list[str]:
    """Return the keys of `stats().stage_seconds`."""
    return [stage.name for stage in (*filter(None, [reader]), *stages)]


def _fuse(reader: Stage | None, stages: Sequence[Stage], schemas: Sequence[Schema]) -> tuple[Stage, ...]:
    """Turn each run of row stages into one stage. `schemas[i]` describes the batches before `stages[i]`."""
    fused: list[Stage] = []
    at = 0
    if isinstance(reader, CellReader):
        run = list(itertools.takewhile(_is_row_stage, stages))
        fused.append(ReadStage(reader, run))
        at = len(run)
    elif reader is not None:
        fused.append(reader)
    while at < len(stages):
        run = _next_run(stages[at:], schemas[at])
        sure = schemas[at].matrices if schemas[at].is_complete else {}
        recipes = recipes_after(run, {key: Recipe(key, (), "densify") for key in sure})
        changed = {key: recipe for key, recipe in recipes.items() if recipe.operations}
        last, if_measured = run[-1] if run else stages[at], {}
        if at and isinstance(move := stages[at - 1], MoveStage) and move.device.type != "cpu":
            if isinstance(last, DensifyStage) and not schemas[at].is_complete:
                others = (key for key in last.keys if key not in changed)
                if_measured = {key: Recipe(key, (Densify(last.dtype),), last.name) for key in others}
            if changed or if_measured:
                fused.insert(-1, MeasureStage(changed | if_measured))
        if run or if_measured:
            fused.append(FusedStage(changed, run or [last], if_measured))
        if not run or (isinstance(run[-1], DensifyStage) and not schemas[at].is_complete):
            # In a batch of unknown make, a densify has more to look for than the run's own matrices.
            fused.append(last)
        at += len(run) or 1
    return _pinned_in_place(fused)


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
                placed[at - 1], at = earlier.pinned_copy(), at - 1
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
        elif use_threads and not (stage.calls_user_code or stage.needs_order):
            place = "threads"
        earlier = runs.pop().stages if runs and runs[-1].place == place != "device" else ()
        runs.append(Run(place, (*earlier, stage)))
    return runs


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
    joined: list[JoinableStage] = []
    while count < len(stages) and isinstance(stage := stages[count], JoinableStage):
        joined.append(stage)
        count += 1
    matrices = [reader.matrices[load.source] for load in loads]
    packs_in_workers = has_workers and reader.device is None
    names = _stats_names(reader, stages)
    taken = names[: len(names) - len(stages[count:])]
    moving = tuple(name for name in taken if name == "to") or (names[0],)
    computing = tuple(name for name in taken[1:] if name not in ("pin", "to")) or moving

    totals: list[list[PerCell]] = [[] for _ in loads]
    for load, plan in outputs.values():
        totals[load] += given_totals(plan.operations)
    pack = PackStage(reader, loads, totals, joined, (names[0],), pinned=not packs_in_workers)
    send = SendStage(device, tuple(reader.matrices), moving, pinned=True)
    decode = DecodeStage(outputs, joined, computing)
    local = (send, decode, *_fuse(None, stages[count:], schemas[count:]))
    if packs_in_workers:
        runs = [Run("workers", (pack,)), *_divide(local, use_threads=True)]
    else:
        runs = _divide((pack, *local), use_threads=True)
    if size is None or reader.device is not None:
        # With the rows on the device, a job is only its labels. Two at a time keep up, and spare the GIL.
        batches = _batches_in(_MOST_ROWS_IN_DEVICE_CACHE_JOB, size or 1, _MOST_BATCHES_IN_DEVICE_CACHE_JOB)
        return Compiled(runs, names, batches)
    counts = [size * reader.rows_per_cell(load.source) for load in loads]
    batch_bytes = int(sum(n * each.read_profile.row_bytes for n, each in zip(counts, matrices, strict=True)))
    batches = _batches_in(_DEVICE_JOB_BYTES, batch_bytes)
    # Packed counts take a third of their decoded bytes, with room to spare.
    return Compiled(runs, names, batches, batches * batch_bytes // 2)
