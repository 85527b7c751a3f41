"""What a pipe says about itself: its repr, and the fix for a slip."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cellpipes._datapipes import external
from cellpipes._engine.stage import Stage
from cellpipes._runtime.sizes import format_bytes
from cellpipes._stages.compile import compile_pipe, count_worker_stages, find_device_route
from cellpipes._stages.fused import FusedStage
from cellpipes._stages.pack import PackStage
from cellpipes._stages.read import ReadStage
from cellpipes._stages.readers import CellReader
from cellpipes._stages.schema import DescribedFeed, Schema
from cellpipes._stages.transfer import DecodeStage, SendStage
from cellpipes._values.operations import Operation
from cellpipes._values.row_pass import plan_pass

_ON_CELLS = "works on cells, before .batch(): write cells.{name}(...).batch(256)."
MISUSE_HINTS = {
    **dict.fromkeys(("shuffle", "sample", "subset", "assign", "cache"), _ON_CELLS),
    "split": "works on cells, before .batch(): write train, test = cells.split(...), and batch each.",
    **dict.fromkeys(("batch", "batch_from"), "is called once, and this pipe is already batched."),
    **dict.fromkeys(("fetch", "collect"), "belongs to the cells: write cells.{name}(...)."),
    "sharding_filter": "is not needed and would lose cells: .loader() shards among workers and ranks.",
    "pin_memory": "is torchdata's stage, which breaks custom types: write .pin().",
}


def describe(source: object, stages: Sequence[Stage], schema: Schema) -> str:
    feed = source if isinstance(source, DescribedFeed) else None
    lines = feed.describe() if feed else [type(source).__name__]
    shared_out = feed is not None or external.is_sharded(source)
    is_routed = (
        feed is not None and isinstance(feed.reader, CellReader) and find_device_route(feed.reader, stages)
    )
    boundary = 0 if is_routed else count_worker_stages(stages)
    lines += map(repr, stages[:boundary])
    if shared_out:
        lines.append("-- workers, if any, run the above; the training process runs the rest --")
    lines += map(repr, stages[boundary:])
    size = feed.batch_size if feed else None
    if schema.matrices:
        amount = "" if size is None else f", about {format_bytes(size * schema.row_bytes())}"
        caveat = "" if schema.is_complete else " (and whatever your functions change)"
        lines += [f"each batch{amount}{caveat}:", *(f"  {line}" for line in schema.describe(size))]
    if fused := [
        line
        for run in compile_pipe(feed, stages, False).runs
        for stage in run.stages
        for line in _fused(stage)
    ]:
        lines += ["fused, with one pass over each row for each [...]:", *(f"  {line}" for line in fused)]
    return "\n  ".join(["Batches", *lines])


def _fused(stage: Stage) -> Iterator[str]:
    """Yield a line for each matrix that a compiled stage transforms, and for each step towards a device."""
    if isinstance(stage, ReadStage):
        for key, (source, operations, _) in stage.recipes.items():
            matrix = stage.reader.matrices[source]
            if operations:
                passes = _passes(operations, matrix.shape[1], matrix.dtype, not matrix.is_sparse)
                passes[0].insert(0, "read" if key == source else f"read {source}")
                yield f"{key}: {_bracketed(passes)}{', into pinned memory' * stage.pinned}"
    elif isinstance(stage, FusedStage):
        for key, (_, operations, _) in stage.recipes.items():
            if len(operations) > 1:
                yield f"{key}: {_bracketed([_words(operations)])}, if it is on the CPU"
    elif isinstance(stage, PackStage) and stage.reader.device is None:
        for source, host_pass in stage.loads:
            yield f"{source}: {_bracketed([['read', *(host_pass.describe() if host_pass else ()), 'pack']])}"
    elif isinstance(stage, SendStage):
        yield f"one copy to {stage.device} for several batches"
    elif isinstance(stage, DecodeStage):
        for key, (_, plan) in stage.outputs.items():
            passes = [
                ["decode", *(plan.row_pass.describe() if plan.row_pass else ())],
                *([word] for word in _words(plan.rest)),
            ]
            yield f"{key}: {_bracketed(passes)}, on the device"


def _passes(
    operations: tuple[Operation, ...], width: int, dtype: np.dtype[Any], is_dense: bool
) -> list[list[str]]:
    """Describe the first pass as it will run, and any operations that it leaves as they were written."""
    row_pass = plan_pass(operations, width, dtype, is_dense)
    return [row_pass.describe(), *([_words(row_pass.rest)] if row_pass.rest else ())]


def _words(operations: Sequence[Operation]) -> list[str]:
    return [type(operation).__name__.lower() for operation in operations]


def _bracketed(passes: list[list[str]]) -> str:
    return " then ".join(f"[{', '.join(words)}]" for words in passes)
