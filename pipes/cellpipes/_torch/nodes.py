"""Our datapipes as nodes of a graph. They describe a pipe, and an engine runs it.

A `Loader` replaces them with engines of its own (`bind.py`). They run by themselves when a pipe is iterated
directly, or by torch's DataLoader or by DataLoader2 with one of torchdata's services.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from cellpipes._compile.compile import compile_pipe
from cellpipes._engine.engine import Engine, ExecutionOptions
from cellpipes._engine.epochs import EpochCounter
from cellpipes._engine.stage import (
    BatchInfo,
    BatchKey,
    EpochSpec,
    Executor,
    InFlight,
    Job,
    Schedule,
    Stage,
)
from cellpipes._runtime.pickling import Opaque
from cellpipes._runtime.seeding import iterate_on_cpu
from cellpipes._stages.schema import DescribedFeed, MatrixSchema, Schema, schemas_along
from cellpipes._torch import callers, datapipes
from cellpipes._torch.datapipes import SHARDING_PRIORITIES, IterDataPipe

S = TypeVar("S", bound=Stage)

# The datapipes of torch and torchdata that make one stream of several sources' batches.
_MIX = frozenset({"Concater", "Multiplexer", "MultiplexerLongest", "SampleMultiplexerDataPipe"})
# All those that yield their sources' batches.
_PASS_ON = _MIX.union(
    {"Cycler", "FullSync", "Header", "InMemoryCacheHolder", "LengthSetter", "Prefetcher", "Repeater"},
    {"Shuffler", "_RandomSplitter", "SplitterIterator"},
)
# The parts of `fork` and `demux`.
BRANCHING = frozenset({"_ChildDataPipe", "_Demultiplexer", "_Forker", "_RoundRobinDemultiplexer"})
# These yield them too, but first show them to a user's function or to another branch, which may change them.
_SHOW = BRANCHING | {"Filter"}


class DescribedNode(IterDataPipe[Any]):
    """One of our datapipes."""

    def _schema(self) -> Schema:
        raise NotImplementedError


class SourceNode(DescribedNode):
    """Holds a feed. Outer loaders shard it, as they would a `sharding_filter`."""

    def __init__(self, feed: Opaque[DescribedFeed]) -> None:
        self.feed = feed
        # By sharding group: this copy's number, and the number of copies.
        self.shards: dict[int, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter(StageNode(self))

    def apply_sharding(
        self, count: int, number: int, sharding_group: int = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        self.shards = {**self.shards, sharding_group: (number, count)}

    def own_share(self, epoch: int, loader_seed: int | None) -> tuple[DescribedFeed, EpochSpec]:
        """Return what this copy of a pipe reads in one epoch."""
        feed, shards = self.feed.value, self.shards
        if not shards:
            callers.refuse_dataset_worker("pipe")
        if is_torchs := SHARDING_PRIORITIES.DEFAULT in shards:
            # torch's DataLoader numbers the workers of all ranks together, with the rank varying fastest.
            number, count = shards[SHARDING_PRIORITIES.DEFAULT]
            world_size = max(count // own_worker_shard()[1], 1)
            rank, worker_shard = number % world_size, (number // world_size, count // world_size)
            if get_worker_info() is None:
                # With no workers, it shards the user's own object, which must not stay sharded.
                self.shards = {key: own for key, own in shards.items() if key != SHARDING_PRIORITIES.DEFAULT}
        else:
            rank, world_size = shards.get(SHARDING_PRIORITIES.DISTRIBUTED, (0, 1))
            worker_shard = shards.get(SHARDING_PRIORITIES.MULTIPROCESSING, (0, 1))
        if world_size > 1 and feed.plan is None:
            raise ValueError(
                "This loader shards among the ranks, which the sampler of .batch_from() may do too, so cells "
                "could be lost. Use pipe.loader(), which leaves the ranks to the sampler."
            )
        if world_size > 1 and is_torchs and loader_seed is not None:
            # Each rank draws its own seed, but the seed of torch's loader is the same on all.
            feed = feed.with_settings({"seed": loader_seed})
        elif world_size > 1 and "unseeded" in feed.automatic():
            raise ValueError(
                "In this loader, the ranks cannot share a drawn seed. Pass the same seed= to shuffle "
                "or sample on every rank, or use pipe.loader()."
            )
        return feed, EpochSpec(epoch, rank, world_size, worker_shard=worker_shard)

    def _schema(self) -> Schema:
        return self.feed.value.schema


class StageNode(DescribedNode):
    """Holds at most one stage. Iterating it runs the stages of all consecutive such nodes in one engine."""

    def __init__(self, upstream: IterDataPipe[Any], stage: Stage | None = None) -> None:
        self._link(_own_copy(upstream), Opaque(stage))

    def _link(self, upstream: IterDataPipe[Any], stage: Opaque[Stage | None]) -> None:
        self._upstream = upstream
        self._stage = stage
        self._epochs = EpochCounter()
        # What an outer loader last gave `set_seed`, and the epoch that this began. None in direct iteration.
        self._loader_seed: int | None = None
        self._seeded_epoch = 0

    def __iter__(self) -> Iterator[Any]:
        callers.refuse_resuming_loaders("pipe")
        return self._iterate()  # Apart, since torch wraps each subclass's `__iter__` in its checks.

    def _iterate(self) -> Iterator[Any]:
        if self._loader_seed is None:
            self._epochs.on_iter()
        (root, stages), epoch = flatten(self), self._epochs.next_pass()
        if isinstance(root, SourceNode):
            feed, spec = root.own_share(epoch, self._loader_seed)
        else:
            feed = feed_of(root)
            spec = EpochSpec(epoch, worker_shard=own_worker_shard(), seed=self._loader_seed or 0)
        return (batch.value for batch in run_alone(feed, stages, spec))

    def __len__(self) -> int:
        feed = feed_of(self)
        if feed.plan is not None and not feed.plan.has_equal_epochs:
            callers.refuse_fixed_length()
        return feed.steps(EpochSpec(self._epochs.upcoming))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of this pipe's next iteration, directly or in torch's `DataLoader`.

        A `Loader` counts its own epochs.

        Parameters
        ----------
        epoch
            The epoch's number, from 0.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> pipe = cellpipes.indexed(np.arange(100)).shuffle(seed=0).batch(100)
        >>> (first,) = pipe
        >>> pipe.set_epoch(0)
        >>> next(iter(pipe)).tolist() == first.tolist()
        True
        """
        for node in datapipes.walk(self):
            if isinstance(node, StageNode):
                node._epochs.set(epoch)
                node._loader_seed = None

    def set_seed(self, seed: int) -> Any:
        """Begin an epoch. Other loaders call this; to choose a seed, pass it to `shuffle`."""
        # They call it on every copy of a pipe, even one that is never iterated, so under them `iter` begins
        # only a pass. They call it on every rank too, so no rank is left waiting for one that raised.
        callers.refuse_resuming_loaders("pipe")
        self._loader_seed, reason = seed, callers.reason_for_seeding()
        if reason == "persistent workers" and self._epochs.upcoming != self._seeded_epoch + 1:
            raise ValueError(
                f"Persistent workers cannot be told of pipe.set_epoch({self._epochs.upcoming}), and would "
                f"run epoch {self._seeded_epoch + 1}. Give the DataLoader pipe.as_dataset() and call "
                "set_epoch on that, or use pipe.loader()."
            )
        if reason != "same epoch":
            self._epochs.on_iter()
            self._seeded_epoch = self._epochs.position.epoch

    def is_replicable(self) -> bool:
        """Return whether torchdata may run this stage in its workers."""
        return self._stage.value is None or not self._stage.value.main_process_only

    def _schema(self) -> Schema:
        root, stages = flatten(self)
        return schemas_along(schema_of(root), stages)[-1]


def flatten(pipe: IterDataPipe[Any]) -> tuple[IterDataPipe[Any], tuple[Stage, ...]]:
    """Return the first node upstream that is no `StageNode`, and the stages from there on."""
    stages: tuple[Stage, ...] = ()
    while isinstance(pipe, StageNode):
        if pipe._stage.value is not None:
            stages = (pipe._stage.value, *stages)
        pipe = pipe._upstream
    return pipe, stages


def pipe_over(feed: DescribedFeed, stages: Sequence[Stage]) -> IterDataPipe[Any]:
    """Return a pipe of these stages, which were made for a feed with the same batches."""
    source: IterDataPipe[Any] = SourceNode(Opaque(feed, changes=not feed.is_constant))
    return functools.reduce(StageNode, stages, source)


def stages_of(pipe: IterDataPipe[Any], kind: type[S]) -> list[S]:
    """Return the stages of this kind in a pipe, on either side of third-party stages."""
    stages = (node._stage.value for node in datapipes.walk(pipe) if isinstance(node, StageNode))
    return [stage for stage in stages if isinstance(stage, kind)]


def feed_of(pipe: IterDataPipe[Any]) -> DescribedFeed:
    """Return the feed of the stages that `flatten` finds."""
    root, _ = flatten(pipe)
    return root.feed.value if isinstance(root, SourceNode) else PipeFeed(root, schema_of(root))


def _own_copy(pipe: IterDataPipe[Any]) -> IterDataPipe[Any]:
    """Copy our nodes, so that an outer loader's sharding and seeding of one branch cannot reach another."""
    if isinstance(pipe, SourceNode):
        return SourceNode(pipe.feed)
    if not isinstance(pipe, StageNode):
        return pipe
    twin = object.__new__(StageNode)
    twin._link(_own_copy(pipe._upstream), pipe._stage)
    return twin


def own_worker_shard() -> tuple[int, int]:
    """Return this process's number among the workers of torch's DataLoader, and their count."""
    worker = get_worker_info()
    return (0, 1) if worker is None else (worker.id, worker.num_workers)


def run_alone(
    feed: DescribedFeed,
    stages: Sequence[Stage],
    spec: EpochSpec,
    n_threads: int | None = None,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> Iterator[InFlight]:
    """Run one epoch with no `Loader`. `is_finalizing` is bound early, since it must outlast the modules."""
    if get_worker_info() is not None:
        if feed.reader is not None:
            feed.reader.in_torch_worker()
        stages = [replacement for stage in stages for replacement in stage.in_torch_worker()]
    options = ExecutionOptions(threads=1 if spec.worker_shard[1] > 1 else n_threads)
    engine = Engine(feed, functools.partial(compile_pipe, feed, stages, False), options)
    jobs = engine.run(spec)
    try:
        yield from iterate_on_cpu(map(list.pop, jobs))
    finally:
        if not is_finalizing():
            jobs.close()
            engine.stop()


class PipeFeed(DescribedFeed):
    """A datapipe that the iterating thread pulls from."""

    can_use_workers = False

    def __init__(self, pipe: IterDataPipe[Any], schema: Schema) -> None:
        self.pipe, self.schema = pipe, schema

    def steps(self, spec: EpochSpec) -> int:
        return len(self.pipe)

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        for step, value in zip(itertools.count(*spec.worker_shard), self.pipe):
            yield self.job_of(value, spec, step)

    @staticmethod
    def job_of(value: Any, spec: EpochSpec, step: int) -> Job:
        return [InFlight(value, BatchInfo(BatchKey(spec.seed, spec.epoch, 0, spec.rank, step)))]


def schema_of(pipe: object) -> Schema:
    """Return what is known of any datapipe's batches, which may be nothing."""
    if isinstance(pipe, DescribedNode):
        return pipe._schema()
    if not isinstance(pipe, IterDataPipe):
        raise TypeError(
            f"Expected an IterDataPipe, not {type(pipe).__name__}. Call .batch(size) on cells, and wrap any "
            "other iterable in torch.utils.data.datapipes.iter.IterableWrapper."
        )
    if (name := datapipes.stock_name(pipe)) not in _PASS_ON | _SHOW:
        return Schema()
    first, *others = [schema_of(source) for source in datapipes.sources(pipe)] or [Schema()]
    if not all(_describe_the_same(first, other) for other in others):
        return Schema()
    is_complete = name in _PASS_ON and all(schema.is_complete for schema in (first, *others))
    for key, matrix in first.matrices.items():
        if any(other.matrices[key].origin != matrix.origin for other in others):
            # The cells come from several sources, so their index no longer tells their dataset.
            origin = matrix.origin._replace(all_present=False, rows=None)
            first = first.with_matrix(key, replace(matrix, origin=origin))
    return replace(first, is_complete=is_complete)


def require_like_sources(pipe: datapipes.Pipe) -> None:
    """Refuse a stream in which one column is two features, or one code is two labels.

    A source in which a user's function has had a hand is left out, since that may have matched them.
    """
    if datapipes.stock_name(pipe) in _MIX:
        known = [source for source in datapipes.sources(pipe) if schema_of(source).is_complete]
        _require_like_features([schema_of(source) for source in known])
        nodes = (node for source in known for node in datapipes.walk(source))
        _require_like_codes([node.feed.value for node in nodes if isinstance(node, SourceNode)])


def require_same_features(matrices: Sequence[MatrixSchema], key: str) -> None:
    """Refuse matrices of combined pipes that differ in their features' names or order."""
    if any(not matrix.var().index.equals(matrices[0].var().index) for matrix in matrices[1:]):
        raise ValueError(
            f"The pipes that are combined here differ in the features of {key!r} or in their order, so a "
            "column is not one feature. Open the files in one call, as a list, or give each pipe the same "
            f".select({key!r}, names) before you combine them."
        )


def _require_like_features(schemas: Sequence[Schema]) -> None:
    # Matrices of different widths cannot pass for each other.
    first: dict[tuple[str, int], MatrixSchema] = {}
    for key, matrix in (item for schema in schemas for item in schema.matrices.items()):
        require_same_features([first.setdefault((key, matrix.width), matrix), matrix], key)


def _require_like_codes(feeds: Sequence[DescribedFeed]) -> None:
    longest: dict[str, list[object]] = {}
    for key, labels in (item for feed in feeds for item in feed.categories().items()):
        shorter, longest[key] = sorted([longest.get(key, []), labels.tolist()], key=len)
        for code, (one, other) in enumerate(zip(shorter, longest[key], strict=False)):
            if one != other:
                raise ValueError(
                    f"In the pipes that are combined here, the code {code} of {key!r} stands for both "
                    f"{one!r} and {other!r}. Open the files in one call, as a list, or give each the same "
                    "categories=. Assign a column before you take the subsets."
                )


def _describe_the_same(one: Schema, other: Schema) -> bool:
    return (
        (set(one.other_keys), one.has_index) == (set(other.other_keys), other.has_index)
        and one.matrices.keys() == other.matrices.keys()
        and all(_is_same_matrix(matrix, other.matrices[key]) for key, matrix in one.matrices.items())
    )


def _is_same_matrix(one: MatrixSchema, other: MatrixSchema) -> bool:
    return (
        (one.width, one.is_sparse, one.dtype) == (other.width, other.is_sparse, other.dtype)
        and one.var().index.equals(other.var().index)
        and one.measured() == other.measured()
    )
