"""The reprs of `Cells` and `Batches`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cellpipes._cache.matrices import PackedMatrix, as_cache
from cellpipes._compile.compile import compile_pipe, count_worker_stages
from cellpipes._compile.fused import FusedStage, ReadStage
from cellpipes._compile.transfer import DecodeStage, PackStage, SendStage, find_device_route
from cellpipes._engine.stage import Stage
from cellpipes._feeds.feeds import SamplerFeed
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._matrix.matrix import describe_memory
from cellpipes._partners.reading import owner_of, partners_of
from cellpipes._plan.order import Order
from cellpipes._rowpass.operations import Operation
from cellpipes._rowpass.plan import plan_pass
from cellpipes._runtime.machine import format_bytes
from cellpipes._stages.readers import CellReader
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import StageNode, feed_of, flatten, schema_of


def describe_cells(selection: Selection, order: Order) -> str:
    lines = [_source(selection), *_order(order), *selection.schema.describe(len(selection))]
    return "\n  ".join(["Cells", *lines])


def describe_batches(pipe: IterDataPipe[Any]) -> str:
    feed, stages, schema = feed_of(pipe), flatten(pipe)[1], schema_of(pipe)
    lines, size = _steps(pipe), feed.batch_size
    if schema.matrices:
        amount = "" if size is None else f", about {format_bytes(size * schema.row_bytes())}"
        caveat = "" if schema.is_complete else " (and whatever your functions change)"
        lines += [f"each batch{amount}{caveat}:", *(f"  {line}" for line in schema.describe(size))]
    if isinstance(feed, SelectionFeed):
        lines += describe_memory(feed.reader.inputs())
    if fused := [
        line
        for run in compile_pipe(feed, stages, False).runs
        for stage in run.stages
        for line in _fused(stage)
    ]:
        lines += ["fused, with one pass over each row for each [...]:", *(f"  {line}" for line in fused)]
    return "\n  ".join(["Batches", *lines])


def _steps(pipe: IterDataPipe[Any]) -> list[str]:
    """Return a line for the source and for each stage, and one that shows where the workers' part ends."""
    feed, (root, stages) = feed_of(pipe), flatten(pipe)
    if isinstance(feed, SelectionFeed):
        lines = [
            _source(feed.selection),
            *_cached(feed.selection),
            *_batching(feed),
            *(each.description + each.draw.note for each in partners_of(feed.selection)),
        ]
    elif upstream := [node for node in datapipes.walk(root) if isinstance(node, StageNode)]:
        return [*_steps(upstream[0]), type(root).__name__, *map(repr, stages)]
    else:
        lines = [type(root).__name__]
    is_routed = isinstance(feed.reader, CellReader) and find_device_route(feed.reader, stages)
    boundary = 0 if is_routed else count_worker_stages(stages)
    divider = ["-- workers, if any, run the above; the training process runs the rest --"]
    return [
        *lines,
        *map(repr, stages[:boundary]),
        *divider * datapipes.is_sharded(root),
        *map(repr, stages[boundary:]),
    ]


def _source(selection: Selection) -> str:
    name = "open" if selection.catalog else repr(selection.reader)
    part = "" if selection.rows is None else f" of {selection.n_rows:,}"
    place = f", cached {selection.cached_where}" if selection.cached_where else ""
    return f"{name}: {len(selection):,}{part} {'cells' if selection.catalog else 'items'}{place}"


def _cached(selection: Selection) -> Iterator[str]:
    """Yield a line for each cache that is read, with what it keeps and its size."""
    seen: dict[PackedMatrix, str] = {}
    for key, matrix in selection.reader.matrices.items():
        if not (cache := as_cache(matrix)):
            continue
        if seen.setdefault(cache, key) != key:
            yield f"  {key}: shares the cache of {seen[cache]}"
            continue
        cells, prefix = owner_of(selection, key)
        width = cells.with_all_features().schema.matrices[key.removeprefix(prefix)].width
        kept = f"{cache.shape[1]:,} of {width:,}" if cache.shape[1] < width else f"all {width:,}"
        n_sums = cache.n_sums - 1  # The first column only counts the values.
        sums = f" and {n_sums} sum{'s' * (n_sums > 1)} for each cell" * (n_sums > 0)
        size = cache.packed_bytes + sum(column.nbytes for column in cache.directory)
        yield f"  {key}: keeps {kept} features{sums}, {format_bytes(size)}"


def _order(order: Order) -> list[str]:
    if order.kind == "shuffle":
        return [f"shuffle(seed={order.seed}, block={order.block}, window={order.window})"]
    if order.kind == "sample":
        weighted = "" if order.cumulative_weights is None else ", weighted"
        return [
            f"sample({order.draws}, seed={order.seed}{weighted}{', replace=False' * bool(order.rotation)})"
        ]
    return []


def _batching(feed: SelectionFeed) -> list[str]:
    if isinstance(feed, SamplerFeed):
        return [f"batch_from({type(feed.sampler).__name__})"]
    assert feed.plan is not None
    batching = feed.plan.batching
    name, size = ("batch_sets", batching.set_size) if batching.set_size else ("batch", batching.size)
    options = [str(batching.size // size)] * bool(batching.set_size) + [str(size)]
    options += ["drop_last=True"] * batching.drop_last
    options += [f"min_size={batching.min_size}"] * (batching.min_size > 1)
    options += [f"by={len(batching.group_names)} groups"] * (batching.groups is not None)
    return [*_order(feed.plan.order), f"{name}({', '.join(options)})"]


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
    return [operation.word for operation in operations]


def _bracketed(passes: list[list[str]]) -> str:
    return " then ".join(f"[{', '.join(words)}]" for words in passes)
