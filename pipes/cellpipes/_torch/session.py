"""One loader over its whole life: its epochs, seeds, ranks and checkpoints."""

import copy
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, SequentialSampler

from cellpipes._engine import ranks
from cellpipes._engine.engine import ExecutionOptions, Stats
from cellpipes._engine.epochs import EpochCounter, Position, read_state, write_state
from cellpipes._engine.stage import EpochSpec
from cellpipes._engine.steps import StepCounter, no_steps
from cellpipes._errors import warn
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import cpu_by_default, resolve_seed
from cellpipes._torch import callers
from cellpipes._torch.bind import BoundGraph, EngineNode
from cellpipes._torch.datapipes import IterDataPipe

T = TypeVar("T")


class Session:
    """What the reading service hands DataLoader2 to iterate, in place of the user's datapipe."""

    def __init__(
        self, pipe: IterDataPipe[Any], options: ExecutionOptions, sharding: ranks.Sharding, steps: int | None
    ) -> None:
        self.pipe, self.sharding = pipe, sharding
        self.graph = BoundGraph(pipe, options)
        self.epochs = EpochCounter()
        # With `steps`, `epochs` counts iterations, and this has the position in the data.
        self.by_steps = None if steps is None else StepCounter(steps)
        # For third-party random stages. It is drawn if they need it and none is given.
        self.seed: int | None = None
        self.has_failed = False
        self._is_seeded = False
        self._next_seed: int | None = None
        self._stats = Stats()
        # It rises when the running iterator must end.
        self._iteration = 0
        self._made_in = os.getpid()

    def __len__(self) -> int:
        if self.by_steps is not None:
            return self.by_steps.steps
        own = self.sharding.ranks()
        return self.graph.steps(EpochSpec(self.epochs.current, own.rank, own.world_size))

    @property
    def has_equal_epochs(self) -> bool:
        """False if it is known that the iterations may differ in length."""
        plans = (node.engine.feed.plan for node in self.graph.engine_nodes)
        return self.by_steps is not None or all(plan is None or plan.has_equal_epochs for plan in plans)

    @property
    def _data_position(self) -> Position:
        return (self.by_steps or self.epochs).position

    def __iter__(self) -> Iterator[Any]:
        callers.refuse_resuming_loaders("Loader")
        # A worker that makes its own loader and names its ranks has chosen its share itself.
        if self._made_in != os.getpid() or self.sharding.chosen is None:
            callers.refuse_dataset_worker("Loader")
        self._abandon()
        self.has_failed = False
        own = self.sharding.ranks()
        if not own.can_share_draws and not self._is_seeded and self.graph.must_share_seed(own.has_replicas):
            given = "a group or mesh of only some ranks" if own.has_replicas else "rank and world_size"
            raise ValueError(
                f"With {given} given, the ranks cannot share a drawn seed. "
                "Pass the same seed= to shuffle or sample on every rank, or call loader.seed()."
            )
        self.epochs.on_iter()
        for engine in (node.engine for node in self.graph.engine_nodes):
            if engine.feed.plan is not None and not own.communicates and not self._data_position.segments:
                engine.feed.plan.steps(self._data_position.epoch, own.world_size)  # Raises if no cut fits.
            engine.start_workers()
        return self._batches(self._iteration, own)

    def _batches(self, iteration: int, own: ranks.Ranks) -> Iterator[Any]:
        """Yield an epoch, which begins with its first batch, and keep no reference to a batch."""
        values, began = None, time.perf_counter()
        while iteration == self._iteration:
            asked = time.perf_counter()
            try:
                with cpu_by_default():
                    if values is None:
                        spec, values = self._begin_iteration(own)
                    ready = list(itertools.islice(values, 1))
            except BaseException as error:
                self.has_failed = isinstance(error, Exception)
                self.stop()
                raise
            stats, now = self._stats, time.perf_counter()
            stats.wait_seconds += now - asked
            stats.seconds = now - began
            if not ready:
                self._end_epoch(own)
                return
            stats.batches += 1
            is_last = self.by_steps is None and self._gave_last()
            self.epochs.on_batch(spec, spec.first_step + stats.batches, is_last)
            yield ready.pop()
        self.has_failed = True
        raise RuntimeError(
            "This iterator is invalidated: its loader was closed, loaded a state, or began another epoch."
        )

    def _gave_last(self) -> bool:
        return self.graph.last_node is not None and self.graph.last_node.gave_last

    def _begin_iteration(self, own: ranks.Ranks) -> tuple[EpochSpec, Iterator[Any]]:
        start, self._stats = self.epochs.begin(), Stats()
        if self.by_steps is None:
            return self._begin_epoch(start, own)
        self.by_steps.begin(start, self.graph.plan, own.world_size)
        return start.spec(own.rank, own.world_size, 0), self._run_on(self.by_steps, own)

    def _run_on(self, counter: StepCounter, own: ranks.Ranks) -> Iterator[Any]:
        """Yield the steps that are left, from as many epochs as that takes."""
        spec = None
        while counter.left:
            if counter.position.finished:
                counter.position = Position(counter.position.epoch + 1)
            start = counter.position
            if spec is None or self.graph.plan is not None:
                spec, values = self._begin_epoch(start, own)
            else:  # With no plan, the ranks' epochs may end at different steps, so they cannot synchronise.
                spec = spec._replace(epoch=start.epoch)
                values = self.graph.run(spec, self._stats)
            step = spec.first_step
            while counter.left and (ready := list(itertools.islice(values, 1))):
                step += 1
                counter.on_batch(Position.after(spec, step, self._gave_last()))
                yield ready.pop()
            if counter.left:
                if not counter.position.segments:
                    raise no_steps(spec.epoch, own.world_size)
                counter.position = counter.position._replace(finished=True)
        self.graph.abandon()

    def _begin_epoch(self, start: Position, own: ranks.Ranks) -> tuple[EpochSpec, Iterator[Any]]:
        graph = self.graph
        if self._next_seed is not None:
            self.reseed(self._next_seed)
        if own.communicates:
            # Take the first rank's draws, and check that all else is the same on every rank.
            self.seed, settings = ranks.gather((self.seed, graph.settings()), own.peers)[0]
            graph.adopt(settings)
            where = {"epoch": start.epoch, "steps taken": [*map(list, start.segments)]}
            if self.by_steps is not None:
                where["steps left"] = self.by_steps.left
            ranks.require_agreement(where | graph.description(), own.peers)
        seed = self.seed or 0
        if own.has_replicas or len(own.peers) > own.world_size:
            # Ranks that get the same batches need the same random numbers.
            graph.adopt_in_all({"sampler_seed": derive_seed("replicas", seed, own.rank) >> 1})
        if not (self._is_seeded or graph.needs_seed):  # So a `map` after `header` follows `shuffle`'s seed.
            seed = next((each["seed"] for each in graph.settings() if "seed" in each), seed)
        spec = start.spec(own.rank, own.world_size, seed)
        if start.finished:
            return spec, iter(())
        self._steps_left(own)  # Raises with a remedy, if the rest of a resumed epoch fits no cut.
        return spec, graph.run(spec, self._stats)

    def _end_epoch(self, own: ranks.Ranks) -> None:
        position = self.epochs.position
        self.epochs.finish()
        if own.world_size > 1 and not position.segments and not position.finished:
            warn(
                f"This epoch has no steps on {own.world_size} ranks. With drop_last=True, a step needs a "
                "full batch for each: lower the batch size, or leave drop_last out."
            )

    def stop(self) -> None:
        """End the running epoch, and free all threads, workers, buffers and files."""
        self._iteration += 1
        self.graph.stop()

    def _abandon(self) -> None:
        self._iteration += 1
        self.graph.abandon()

    def stats(self) -> Stats:
        return copy.deepcopy(self._stats)

    def steps_left(self) -> int | None:
        """Return this rank's remaining steps, if another number of ranks has changed their count."""
        return None if self.by_steps is not None else self._steps_left(self.sharding.ranks())

    def _steps_left(self, own: ranks.Ranks) -> int | None:
        plan, spec = self.graph.plan, self._data_position.spec(own.rank, own.world_size, 0)
        if plan is None or not spec.done_segments:
            return None
        try:
            return plan.epoch(spec.epoch, own.world_size, spec.done_segments).steps - spec.first_step
        except ValueError as error:
            remedy = f"skip them with set_epoch({spec.epoch + 1})"
            if self.by_steps is not None:
                remedy = "resume from an earlier checkpoint, or take a step on the old number of ranks first"
            error.add_note(
                "This epoch began on another number of ranks. If its last cells cannot be shared "
                f"among {own.world_size}, {remedy}."
            )
            raise

    @property
    def has_drawn_seed(self) -> bool:
        """Whether the order rests on a draw from torch's global generator."""
        return not self._is_seeded and (self.graph.has_random_stage or self.graph.has_unseeded_feed)

    def draw_seed(self) -> None:
        """Draw from torch's global generator only if the graph needs it, since that moves the generator."""
        self.seed = resolve_seed(None) if self.graph.needs_seed else 0

    def reseed(self, seed: int) -> None:
        """Take a seed, but not within an epoch: its position counts batches of the old order."""
        position = self._data_position
        if position.segments and not position.finished:
            self._next_seed = seed
            return
        self.seed, self._is_seeded, self._next_seed = seed, True, None
        self.graph.adopt_in_all({"seed": seed})

    def state_dict(self) -> dict[str, Any]:
        node, position = self._resumable_node(), self.epochs.position
        if self.by_steps is None:
            return write_state(position, node.engine.feed.settings(), node.identity())
        position, entry = self.by_steps.state(position, self.graph.plan, self.sharding.ranks().world_size)
        return write_state(position, node.engine.feed.settings(), node.identity()) | {"steps": entry}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        node = self._resumable_node()
        position, settings = read_state(state, node.engine.feed, node.identity())
        if ("steps" in state) != (self.by_steps is not None):
            theirs, remedy = ("with", "Pass steps=") if "steps" in state else ("without", "Leave steps= out")
            raise ValueError(f"The state comes from a loader {theirs} steps=. {remedy} to resume from it.")
        if self.by_steps is not None:
            position = self.by_steps.load(position, state)
        self._abandon()
        self.graph.adopt([settings])
        self._is_seeded, self._next_seed = True, None
        self.epochs.load(position)

    def _resumable_node(self) -> EngineNode:
        if self.graph.plan is None:
            raise TypeError(
                "This loader cannot save or load a position, because a sampler or a datapipe from outside "
                "cellpipes decides its batches. Use .batch() and cellpipes' own stages, or call set_epoch() "
                "to resume at an epoch's start."
            )
        return self.graph.engine_nodes[0]

    def order_state(self) -> dict[str, Any]:
        """Return what gives the same epochs again, for a pipe that has no position to save."""
        seeds = {"seed": self.seed, "is seeded": self._is_seeded, "settings": self.graph.settings()}
        return {**seeds, "description": self.graph.description()}

    def load_order_state(self, state: Mapping[str, Any]) -> None:
        self.graph.adopt(state["settings"])
        if found := ranks.differences(state["description"], self.graph.description(), "in the state", "here"):
            raise ValueError(f"The state comes from other data or options:{found}")
        self.seed, self._is_seeded = state["seed"], state["is seeded"]

    def sampler(self, loader: Iterable[Any]) -> "_Sampler":
        return (_Sampler if self.graph.is_shuffled else _SequentialSampler)(loader, self)


class _PassingOn:
    """A dataset whose "indices" are finished batches."""

    @staticmethod
    def __getitems__(batch: T) -> T:
        return batch


class LikeDataLoader:
    """With a `sampler`, the attributes that trainers read from torch's `DataLoader`.

    `accelerate.skip_first_batches` builds a new `DataLoader` from another's batch sampler, `dataset` and
    `collate_fn`. Here the first gives finished batches and the others pass them on, so the new loader has the
    order, ranks and workers of ours.
    """

    dataset = _PassingOn()
    collate_fn = staticmethod(_PassingOn.__getitems__)
    batch_sampler = prefetch_factor = None

    def __bool__(self) -> bool:
        return True  # Or testing a loader would call `len`, which may raise.


class _Sampler(BatchSampler):
    """Stands where trainers look for a DistributedSampler or a batch sampler."""

    def __init__(self, loader: Iterable[Any], session: Session) -> None:
        self._loader, self._session = loader, session
        self.set_epoch = session.epochs.set

    def __len__(self) -> int:
        return len(self._session)

    def __iter__(self) -> Iterator[Any]:
        session = self._session
        if session.graph.is_shuffled and (session.has_drawn_seed or not session.epochs.is_start_chosen):
            raise ValueError(
                "Skipping batches resumes a run only from the start of that run's epoch and with its seed, "
                "or else cells are repeated and lost. Pass seed= to shuffle or sample, and call "
                "loader.set_epoch(epoch) first. Or use loader.state_dict() and load_state_dict(), and skip "
                "nothing."
            )
        yield from self._loader


class _SequentialSampler(_Sampler, SequentialSampler):
    """By this class, Lightning knows that every epoch has the same order."""
