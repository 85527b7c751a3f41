"""A loader's own copy of a graph of datapipes, in which each part that we can run has an engine."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

from cellpipes._compile.compile import compile_pipe
from cellpipes._engine.engine import Engine, ExecutionOptions, Stats
from cellpipes._engine.epochs import NEXT_PASS, identity_of
from cellpipes._engine.stage import EpochSpec, Executor, Job, JobContext, Jobs, Schedule, Stage, run_job
from cellpipes._engine.workers import WorkerPool
from cellpipes._plan.epoch import Plan
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import seed_globals
from cellpipes._stages.schema import DescribedFeed, Schema, schemas_along
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe, ShardingFilter
from cellpipes._torch.nodes import DescribedNode, PipeFeed, SourceNode, feed_of, flatten, require_like_sources


class BoundGraph:
    """Runs any graph of datapipes, and knows where its randomness comes from."""

    def __init__(self, pipe: IterDataPipe[Any], options: ExecutionOptions) -> None:
        for node in datapipes.walk(pipe):
            require_like_sources(node)
        self._pipe = _bind(pipe, options)
        nodes = list(datapipes.walk(self._pipe))
        self.engine_nodes = [node for node in nodes if isinstance(node, EngineNode)]
        # The node that gives the graph's batches, unless a third-party stage comes last.
        self.last_node = self._pipe if isinstance(self._pipe, EngineNode) else None
        feeds = [node.engine.feed for node in self.engine_nodes]
        branches = [feed.pipe for feed in feeds if isinstance(feed, _ShardedPipeFeed)]
        self._nodes = nodes + [node for branch in branches for node in datapipes.walk(branch)]

        self.has_random_stage = any(map(datapipes.is_random, self._nodes))
        self.has_unseeded_feed = any("unseeded" in feed.automatic() for feed in feeds)
        # A user's sampler may list other batches when an epoch is run again.
        self.has_random_sampler = any(feed.plan is None and feed.is_shuffled for feed in feeds)
        self.is_shuffled = self.has_random_stage or any(feed.is_shuffled for feed in feeds)
        # Third-party sources and random stages need the loader's seed. Our feeds bring their own.
        self.needs_seed = self.has_random_stage or any(
            not isinstance(node, EngineNode) and not datapipes.sources(node) for node in self._nodes
        )

    @property
    def plan(self) -> Plan | None:
        """What fixes the batches, and so allows exact resume, unless a sampler or a third party has a say."""
        return None if self.last_node is None else self.last_node.engine.feed.plan

    def must_share_seed(self, has_replicas: bool) -> bool:
        """Return whether the ranks would repeat or lose cells if each drew its own seed."""
        if has_replicas:
            return self.has_unseeded_feed or self.needs_seed
        # Only the shuffles that come before the sharding must agree.
        shared = (node for each in filter(datapipes.is_sharder, self._nodes) for node in datapipes.walk(each))
        return self.has_unseeded_feed or any(map(datapipes.is_random, shared))

    def steps(self, spec: EpochSpec) -> int:
        datapipes.shard(self._pipe, spec.rank, spec.world_size)
        for node in self.engine_nodes:
            node.spec_for_len = spec
        try:
            return len(self._pipe)
        except NotImplementedError as error:  # `list(loader)` asks too, and forgives only a TypeError.
            raise TypeError(f"This loader's {type(self._pipe).__name__} has no length.") from error

    def run(self, spec: EpochSpec, stats: Stats) -> Iterator[Any]:
        """Return one epoch's batches, whose cells and times are added to `stats`."""
        datapipes.shard(self._pipe, spec.rank, spec.world_size)
        datapipes.seed(self._pipe, (spec.seed, spec.epoch), spec.rank)
        for node in self.engine_nodes:
            node.spec, node.stats = spec, stats
        return iter(self._pipe) if self.last_node is None else self.last_node.batches()

    def abandon(self) -> None:
        for node in self.engine_nodes:
            node.abandon()

    def stop(self) -> None:
        self.abandon()
        for node in self.engine_nodes:
            node.engine.stop()

    def settings(self) -> list[dict[str, int]]:
        return [node.engine.feed.settings() for node in self.engine_nodes]

    def adopt(self, settings: list[dict[str, int]]) -> None:
        """Replace each feed's automatic settings. If they are another graph's, `description` will differ."""
        for node, chosen in zip(self.engine_nodes, settings, strict=False):
            node.engine.feed = node.engine.feed.with_settings(chosen)

    def adopt_in_all(self, settings: dict[str, int]) -> None:
        self.adopt([settings] * len(self.engine_nodes))

    def description(self) -> dict[str, Any]:
        """Return the data, options and settings of every source."""
        return {
            f"source {number}: {key}" if number else key: value
            for number, node in enumerate(self.engine_nodes)
            for key, value in (node.identity() | node.engine.feed.settings()).items()
        }


class EngineNode(DescribedNode):
    """Stands in a loader's graph for the nodes that one engine runs."""

    def __init__(self, feed: DescribedFeed, stages: Sequence[Stage], options: ExecutionOptions) -> None:
        has_workers = options.workers > 0 and feed.can_use_workers
        self.engine = Engine(feed, functools.partial(compile_pipe, feed, stages, has_workers), options)
        # What iterating yields next, and what `len` counts.
        self.spec = self.spec_for_len = EpochSpec(0)
        self.stats = Stats()
        self.gave_last = False
        self._stages, self._input_schema = stages, feed.schema
        self._running: Jobs | None = None
        # As an attribute, a datapipe that runs in this process stays part of the graph.
        self._source = feed.pipe if type(feed) is PipeFeed else None

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def __len__(self) -> int:
        return self.engine.feed.steps(self.spec_for_len)

    def batches(self) -> Iterator[Any]:
        """Do as `iter`, without the checks that torch wraps around each step of a datapipe."""
        self.abandon()
        spec, self.spec = self.spec, self.spec._replace(epoch=self.spec.epoch + NEXT_PASS)
        self._running = self.engine.run(spec, expect_more=True)
        # Every stage is listed, even one that takes no time because another does its work.
        self.stats.stage_seconds = dict.fromkeys(self.engine.compiled.names, 0.0) | self.stats.stage_seconds
        return map(self._deliver, self._running)

    def abandon(self) -> None:
        """Drop the batches that are under way."""
        running, self._running = self._running, None
        if running is not None and not running.gi_running:  # type: ignore[attr-defined]
            running.close()

    def identity(self) -> dict[str, Any]:
        return identity_of(self.engine.feed, self._stages)

    def _deliver(self, job: Job) -> Any:
        (value, info, timings), stats = job.pop(), self.stats
        stats.cells += 0 if info.rows is None else len(info.rows)
        for name, seconds in timings:
            stats.stage_seconds[name] = stats.stage_seconds.get(name, 0.0) + seconds
        self.gave_last = info.is_last
        return value

    def _schema(self) -> Schema:
        return schemas_along(self._input_schema, self._stages)[-1]


def _bind(pipe: IterDataPipe[Any], options: ExecutionOptions) -> IterDataPipe[Any]:
    """Return a copy of the graph in which engines replace our nodes and third-party sharded branches."""
    graph = datapipes.copy_graph(pipe)
    for node in datapipes.walk(graph):
        if datapipes.is_sharder(node) and any(map(datapipes.is_sharder, list(datapipes.walk(node))[1:])):
            raise ValueError(
                "The pipe is sharded twice, which would lose data. Remove the later .sharding_filter(): "
                "a cellpipes source shards itself."
            )
    readers = _count_readers(graph)
    # By id: a node, which is held so that its id is not reused, and its replacement.
    bound: dict[int, tuple[IterDataPipe[Any], IterDataPipe[Any]]] = {}

    def replace(node: IterDataPipe[Any]) -> IterDataPipe[Any]:
        if id(node) not in bound:
            bound[id(node)] = (node, convert(node))
        return bound[id(node)][1]

    def convert(node: IterDataPipe[Any]) -> IterDataPipe[Any]:
        root, stages = flatten(node)
        if isinstance(root, SourceNode):
            return EngineNode(feed_of(root), stages, options)
        if _suits_workers(root) and _stands_alone(root, readers):
            return EngineNode(_ShardedPipeFeed(root, options.workers), stages, options)
        if root is not node:
            return EngineNode(feed_of(replace(root)), stages, options) if stages else replace(root)
        if not datapipes.is_dispatcher(node):
            datapipes.replace_sources(node, replace)
            return node
        return ShardingFilter(replace(node.source_datapipe))

    return replace(graph)


def _count_readers(pipe: IterDataPipe[Any]) -> Counter[int]:
    return Counter(id(source) for node in datapipes.walk(pipe) for source in datapipes.sources(node))


def _stands_alone(branch: IterDataPipe[Any], readers: Counter[int]) -> bool:
    """Return whether nothing else reads from `branch`, as the other half of a `fork` or `demux` would."""
    inside = _count_readers(branch)
    return readers[id(branch)] <= 1 and all(readers[node] == count for node, count in inside.items())


def _suits_workers(pipe: IterDataPipe[Any]) -> bool:
    return datapipes.is_sharded(pipe) and all(
        datapipes.is_replicable(node)
        and not isinstance(node, DescribedNode)
        and not datapipes.is_dispatcher(node)
        for node in datapipes.walk(pipe)
    )


class _ShardedPipeFeed(PipeFeed):
    """A datapipe in which every item passes a sharding filter, so that each worker can iterate a copy."""

    can_use_workers = drives_workers = True

    def __init__(self, pipe: IterDataPipe[Any], workers: int) -> None:
        super().__init__(pipe, Schema())
        self._workers = workers
        # In a worker: its items, with their steps.
        self._items: Iterator[tuple[int, Any]] = iter(())

    @property
    def job_data(self) -> "_ShardedPipeFeed":
        return self

    def steps(self, spec: EpochSpec) -> int:
        """Add up the workers' lengths: each batches, or takes the head of, its own shard."""
        total = 0
        for worker in range(self._workers or 1):
            datapipes.shard(self.pipe, spec.rank, spec.world_size, worker, self._workers or 1)
            total += super().steps(spec)
        return total

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        """Take an item from each worker in turn, until all have run out."""
        if not isinstance(executor, WorkerPool):
            self._shard_and_seed(spec, 0)
            yield from super().schedule(spec, executor, 1)
            return
        workers = range(self._workers)
        for begun in [executor.submit_to(worker, _begin, spec, worker) for worker in workers]:
            begun.result()
        pending = deque((worker, executor.submit_to(worker, _pull, spec)) for worker in [*workers] * 2)
        try:
            while pending:
                worker, future = pending.popleft()
                if job := future.result():
                    pending.append((worker, executor.submit_to(worker, _pull, spec)))
                    yield job
        finally:
            for _, future in pending:
                future.cancel()

    def _shard_and_seed(self, spec: EpochSpec, worker: int) -> None:
        datapipes.shard(self.pipe, spec.rank, spec.world_size, worker, self._workers or 1)
        datapipes.seed(self.pipe, (spec.seed, spec.epoch), spec.rank, worker)


def _begin(context: JobContext, spec: EpochSpec, worker: int) -> None:
    feed: _ShardedPipeFeed = context.feed_data
    feed._shard_and_seed(spec, worker)
    seed_globals(derive_seed("worker", spec.seed, spec.epoch, spec.rank, worker))
    feed._items = zip(itertools.count(worker, feed._workers), feed.pipe)


def _pull(context: JobContext, spec: EpochSpec) -> Job:
    """Return the worker's next batch as a job, which is empty at the end."""
    for step, value in context.feed_data._items:
        return run_job(context, PipeFeed.job_of(value, spec, step))
    return []
