"""One loader's graph over its whole life: epochs, ranks, checkpoints and the end.

A `Loader` in the terms of torch's `DataLoader`, for trainers that look inside one.

`accelerate.skip_first_batches` builds a new `DataLoader` from another's batch sampler, `dataset` and
`collate_fn`. Here the first gives finished batches and the others pass them on, so the new loader has the
order, ranks and workers of ours. Hugging Face's `Trainer` sets the epoch on that sampler.
"""

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, IterDataPipe, SequentialSampler

from cellpipes._engine import ranks
from cellpipes._engine.engine import ExecutionOptions, StatsRecorder
from cellpipes._engine.epochs import EpochCounter, Position, as_epoch, check_state, identity_of, write_state
from cellpipes._engine.stage import EpochSpec, Feed
from cellpipes._errors import warn
from cellpipes._plan.epoch import EpochSegment, Plan
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._torch import callers, datapipes
from cellpipes._torch.bind import EngineNode, bind
from cellpipes._torch.nodes import PipeFeed, ShardedPipeFeed


class Session(IterDataPipe[Any]):
    """The datapipe that the reading service hands back to DataLoader2."""

    def __init__(self, pipe: IterDataPipe[Any], options: ExecutionOptions, sharding: ranks.Sharding) -> None:
        self.epochs = EpochCounter()
        self.recorder = StatsRecorder()
        # For third-party random stages. It is drawn if they need it and none is given.
        self.seed: int | None = None
        self.has_failed = False
        self._sharding = sharding
        self._is_seeded = False
        self._next_seed: int | None = None
        self._iteration = 0
        self._made_in = os.getpid()
        self._graph = bind(pipe, options, self.recorder)
        self._engine_nodes = [node for node in datapipes.walk(self._graph) if isinstance(node, EngineNode)]

    @property
    def needs_seed(self) -> bool:
        """Whether a third-party source or random stage is there. Our feeds bring their own seeds."""
        sources = (node for node in datapipes.walk(self._graph) if not datapipes.sources(node))
        return self._has_random_stage or any(
            not isinstance(node, EngineNode) or isinstance(node.engine.feed, PipeFeed) for node in sources
        )

    @property
    def is_shuffled(self) -> bool:
        """Whether the epochs may differ in order."""
        return self._has_random_stage or any(feed.is_shuffled for feed in self._feeds())

    @property
    def has_drawn_seed(self) -> bool:
        """Whether the order rests on a draw from torch's global generator."""
        return not self._is_seeded and (self._has_random_stage or self._has_unseeded_feed)

    @property
    def _has_random_stage(self) -> bool:
        return any(map(datapipes.is_random, self._all_nodes()))

    @property
    def _has_unseeded_feed(self) -> bool:
        return any("unseeded" in feed.automatic() for feed in self._feeds())

    @property
    def has_position(self) -> bool:
        """Whether `state_dict` works."""
        return self._plan() is not None

    @property
    def world_size(self) -> int:
        return self._ranks().world_size

    def steps_left(self) -> int | None:
        """Return this rank's remaining steps, if the epoch was begun on another number of ranks."""
        own, plan = self._ranks(), self._plan()
        spec = self.epochs.position.spec(own.rank, own.world_size, 0)
        if plan is None or not spec.done_segments:
            return None
        return plan.epoch(spec.epoch, own.world_size, spec.done_segments).steps - spec.first_step

    def reseed(self, seed: int) -> None:
        """Take a seed, but not within an epoch: its position counts batches of the old order."""
        position = self.epochs.position
        if position.segments and not position.finished:
            self._next_seed = seed
            return
        self.seed, self._is_seeded, self._next_seed = seed, True, None
        self._adopt([{"seed": seed}] * len(self._engine_nodes))

    def __len__(self) -> int:
        own = self._ranks()
        datapipes.shard(self._graph, own.rank, own.world_size)
        for node in self._engine_nodes:
            node.spec_for_len = EpochSpec(self.epochs.current, own.rank, own.world_size)
        try:
            return len(self._graph)
        except NotImplementedError as error:  # `list(loader)` asks too, and forgives only a TypeError.
            raise TypeError(f"This loader's {type(self._graph).__name__} has no length.") from error

    def __iter__(self) -> Iterator[Any]:
        callers.refuse_resuming_loaders("Loader")
        # A worker that makes its own loader and names its ranks has chosen its share itself.
        if callers.is_in_dataset_worker() and (self._made_in != os.getpid() or self._sharding.chosen is None):
            raise callers.worker_error("Loader")
        self._abandon()
        self.has_failed = False
        own = self._ranks()
        if not own.can_share_draws:
            self._require_seed(own)
        self.epochs.on_iter()
        if not own.communicates and not self.epochs.position.segments:
            for feed in self._feeds():
                if feed.plan is not None:
                    feed.plan.steps(self.epochs.position.epoch, own.world_size)  # Raises if no cut fits.
        for node in self._engine_nodes:
            node.engine.start_workers()
        return self._batches(self._iteration, own)

    def stop(self) -> None:
        """End the running epoch, and free all threads, workers, buffers and files."""
        self._abandon()
        for node in self._engine_nodes:
            node.engine.stop()

    def state_dict(self) -> dict[str, Any]:
        feed = self._resumable_feed()
        return write_state(self.epochs.position, feed.settings(), self._identity(self._engine_nodes[0]))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, settings = check_state(state, self._resumable_feed(), self._identity(self._engine_nodes[0]))
        self._abandon()
        self._adopt([settings])
        self._is_seeded, self._next_seed = True, None
        self.epochs.load(position)

    @property
    def has_random_sampler(self) -> bool:
        """Whether a user's sampler may list other batches when an epoch is run again."""
        return any(feed.plan is None and feed.is_shuffled for feed in self._feeds())

    def order_state(self) -> dict[str, Any]:
        """Return what gives the same epochs again, for a pipe that has no position to save."""
        seeds = {"seed": self.seed, "is seeded": self._is_seeded, "settings": self._settings()}
        return {**seeds, "description": self._description()}

    def load_order_state(self, state: Mapping[str, Any]) -> None:
        if len(state["settings"]) == len(self._engine_nodes):
            self._adopt(state["settings"])
        if found := ranks.differences(state["description"], self._description(), "in the state", "here"):
            raise ValueError(f"The state comes from other data or options:{found}")
        self.seed, self._is_seeded = state["seed"], state["is seeded"]

    def _batches(self, iteration: int, own: ranks.Ranks) -> Iterator[Any]:
        since = time.perf_counter()
        self._require_current(iteration)
        start = self.epochs.begin()
        if self._next_seed is not None:
            self.reseed(self._next_seed)
        self.recorder.reset()
        try:
            with cpu_by_default():
                if own.communicates:
                    self._agree(start, own.peers)
                if own.has_replicas or len(own.peers) > own.world_size:
                    # Ranks that get the same batches need the same random numbers.
                    shared = derive_seed("replicas", self.seed or 0, own.rank) >> 1
                    self._adopt([{"sampler_seed": shared}] * len(self._engine_nodes))
                spec = self._set_epoch_spec(start, own)
                datapipes.seed(self._graph, (spec.seed, spec.epoch), own.rank)
                last = self._graph if isinstance(self._graph, EngineNode) else None
                values = iter(() if start.finished else self._graph if last is None else last.batches())
        except BaseException as error:
            self._fail(error)
            raise
        steps, end = spec.first_step, object()
        while True:
            try:
                with cpu_by_default():
                    ready = [next(values, end)]
            except BaseException as error:
                if spec.done_segments and steps == 0 and isinstance(error, ValueError):
                    error.add_note(
                        "This epoch began on another number of ranks. If its last cells cannot be shared "
                        f"among {own.world_size}, skip them with set_epoch({spec.epoch + 1})."
                    )
                self._fail(error)
                raise
            if ready[0] is end:
                break
            steps += 1
            is_last = last is not None and last.gave_last
            self.epochs.on_batch(
                Position(spec.epoch, (*spec.done_segments, EpochSegment(own.world_size, steps)), is_last)
            )
            self.recorder.add_wait(since, 1)
            yield ready.pop()
            since = time.perf_counter()
            self._require_current(iteration)
        self.epochs.finish()
        self.recorder.add_wait(since, 0)
        if steps == 0 and own.world_size > 1 and not start.segments and not start.finished:
            warn(
                f"This epoch has no steps on {own.world_size} ranks. With drop_last=True, a step needs a "
                "full batch for each: lower the batch size, or leave drop_last out."
            )

    def _fail(self, error: BaseException) -> None:
        self.has_failed = isinstance(error, Exception)
        self.stop()

    def _require_current(self, iteration: int) -> None:
        if iteration != self._iteration:
            self.has_failed = True
            raise RuntimeError("This iterator has ended: its loader was closed, or loaded a state.")

    def _abandon(self) -> None:
        self._iteration += 1
        for node in self._engine_nodes:
            node.abandon()

    def _ranks(self) -> ranks.Ranks:
        return self._sharding.ranks()

    def _set_epoch_spec(self, position: Position, own: ranks.Ranks) -> EpochSpec:
        seed = self.seed or 0
        if not (self._is_seeded or self.needs_seed):  # So a `map` after `header` follows `shuffle`'s seed.
            seed = next((own["seed"] for own in self._settings() if "seed" in own), seed)
        spec = position.spec(own.rank, own.world_size, seed)
        datapipes.shard(self._graph, own.rank, own.world_size)
        for node in self._engine_nodes:
            node.spec = spec
        return spec

    def _plan(self) -> Plan | None:
        """Return what fixes the loader's batches, unless a sampler or a third-party datapipe has a say."""
        return self._graph.engine.feed.plan if isinstance(self._graph, EngineNode) else None

    def _feeds(self) -> list[Feed]:
        return [node.engine.feed for node in self._engine_nodes]

    def _all_nodes(self) -> list[datapipes.Pipe]:
        """Return the graph's nodes, and those of the branches that workers iterate."""
        branches = [feed.pipe for feed in self._feeds() if isinstance(feed, ShardedPipeFeed)]
        return [node for pipe in (self._graph, *branches) for node in datapipes.walk(pipe)]

    def _resumable_feed(self) -> Feed:
        if not self.has_position:
            raise TypeError(
                "This loader cannot save or load a position, because a sampler or a datapipe from outside "
                "cellpipes decides its batches. Use .batch() and cellpipes' own stages, or call set_epoch() "
                "to resume at an epoch's start."
            )
        return self._feeds()[0]

    def _identity(self, node: EngineNode) -> dict[str, Any]:
        return identity_of(node.engine.feed, node.stages)

    def _adopt(self, settings: list[dict[str, int]]) -> None:
        for node, chosen in zip(self._engine_nodes, settings, strict=True):
            node.engine.feed = node.engine.feed.with_settings(chosen)

    def _settings(self) -> list[dict[str, int]]:
        return [feed.settings() for feed in self._feeds()]

    def _agree(self, position: Position, peers: tuple[int, ...]) -> None:
        """Take the first rank's draws, and check that all else is the same on every rank."""
        self.seed, settings = ranks.gather((self.seed, self._settings()), peers)[0]
        if len(settings) == len(self._engine_nodes):
            self._adopt(settings)
        where = {"epoch": position.epoch, "steps taken": [*map(list, position.segments)]}
        ranks.require_agreement(where | self._description(), peers)

    def _description(self) -> dict[str, Any]:
        """Return the data, options and settings of every source."""
        description: dict[str, Any] = {}
        for number, (node, chosen) in enumerate(zip(self._engine_nodes, self._settings(), strict=True)):
            prefix = f"source {number}: " if number else ""
            description |= {prefix + key: value for key, value in {**self._identity(node), **chosen}.items()}
        return description

    def _require_seed(self, own: ranks.Ranks) -> None:
        if self._is_seeded:
            return
        nodes = self._all_nodes()
        if not own.has_replicas:  # Only the shuffles that come before the sharding must agree.
            nodes = [
                node for sharder in filter(datapipes.is_sharder, nodes) for node in datapipes.walk(sharder)
            ]
        if (
            self._has_unseeded_feed
            or any(map(datapipes.is_random, nodes))
            or (own.has_replicas and self.needs_seed)
        ):
            given = "a group or mesh of only some ranks" if own.has_replicas else "rank and world_size"
            raise ValueError(
                f"With {given} given, the ranks cannot share a drawn seed. "
                "Pass the same seed= to shuffle or sample on every rank, or call loader.seed()."
            )


T = TypeVar("T")


def unchanged(batch: T) -> T:
    return batch


class FinishedBatches:
    """Stands where trainers look for a dataset."""

    __getitems__ = staticmethod(unchanged)


class LoaderSampler(BatchSampler):
    """Stands where trainers look for a DistributedSampler or a batch sampler."""

    def __init__(self, loader: Any, session: Session) -> None:
        self._loader, self._session = loader, session

    def set_epoch(self, epoch: int) -> None:
        self._session.epochs.set(as_epoch(epoch))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        session = self._session
        if session.is_shuffled and (session.has_drawn_seed or not session.epochs.is_start_chosen):
            raise ValueError(
                "Skipping batches resumes a run only from the start of that run's epoch and with its seed, "
                "or else cells are repeated and lost. Pass seed= to shuffle or sample, and call "
                "loader.set_epoch(epoch) first. Or use loader.state_dict() and load_state_dict(), and skip "
                "nothing."
            )
        yield from self._loader


class SequentialLoaderSampler(LoaderSampler, SequentialSampler):
    """By this class, Lightning knows that every epoch has the same order."""
