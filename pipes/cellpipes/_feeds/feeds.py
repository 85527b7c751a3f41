"""The feeds that `.batch` and `.batch_from` put at the start of a pipe, and `fetch`, which needs none."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import SequentialSampler

from cellpipes._cache.matrices import as_cache
from cellpipes._engine.stage import (
    BatchInfo,
    BatchKey,
    EpochSpec,
    Executor,
    InFlight,
    Job,
    Schedule,
    device_index_of,
)
from cellpipes._feeds.selection import Selection, SelectionFeed, as_positions
from cellpipes._feeds.window import WindowRows
from cellpipes._plan.batching import Window
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import MOST_LANES
from cellpipes._plan.profile import followed_groups
from cellpipes._plan.seeds import derive_seed, digest
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import user_code
from cellpipes._stages.readers import DatasetReader, ReadRequest
from cellpipes._types import Rows

_GROUPS, _FIRST_WINDOW = "row groups", "first window"


class PlannedFeed(SelectionFeed):
    """Batches that follow from the seed, the epoch and the ranks."""

    plan: Plan

    def __init__(self, selection: Selection, plan: Plan) -> None:
        size, has_sets = plan.batching.size, plan.batching.set_size > 0
        super().__init__(selection, size if has_sets else min(size, plan.order.length(plan.count)))
        if has_sets:
            self.schema = self.schema.with_keys("repeat")
        self.is_constant = selection.catalog is not None
        self.is_shuffled = plan.order.kind != "stored"
        self.plan = plan

    def over(self, selection: Selection) -> Self:
        """Return the same batches of `selection`, which has the same cells."""
        return type(self)(selection, self.plan)

    def steps(self, spec: EpochSpec) -> int:
        return self.plan.steps(spec.epoch, spec.world_size)

    def identity(self) -> dict[str, Any]:
        return dict(self._identity)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        order, batching = self.plan.order, self.plan.batching
        return {
            **self.selection.identity(),
            "order": order.kind,
            "draws": order.draws,
            "weights": None if order.cumulative_weights is None else digest(order.cumulative_weights),
            "size": batching.size,
            "drop_last": batching.drop_last,
            "min_size": batching.min_size,
            "by": None if batching.groups is None else digest(batching.groups),
            **({"set size": batching.set_size} if batching.set_size else {}),
            **({"without replacement": "".join(map(digest, order.rotation))} if order.rotation else {}),
        }

    def can_read_early(self) -> bool:
        return self._can_read_early

    @functools.cached_property
    def _can_read_early(self) -> bool:
        # Data in memory belongs to the user, who may change it between epochs.
        matrices = self.reader.inputs()
        return self.is_constant and all(as_cache(each) or each.provenance() for each in matrices)

    def settings(self) -> dict[str, int]:
        order = self.plan.order
        settings = {"seed": order.seed, "block": order.block, "window": order.window}
        if order.first_window:
            settings[_FIRST_WINDOW] = order.first_window
        if order.group_edges is not None:
            # Settings are whole numbers from 1, and these 48 bits survive any JSON reader.
            settings[_GROUPS] = int(digest(order.group_edges)[:12], 16) + 1
            if order.lanes != MOST_LANES:
                settings["lanes"] = order.lanes
        return settings

    def automatic(self) -> frozenset[str]:
        return self.plan.order.automatic

    def with_settings(self, settings: dict[str, int]) -> Self:
        order = self.plan.order
        replaced = order.automatic & settings.keys() & self.settings().keys()
        changes: dict[str, Any] = {key: settings[key] for key in replaced}
        # The rest is ours to choose. A state lacks what its order did without, as those of earlier releases
        # did, and a cache takes over the states of its source.
        if "block" in settings:
            changes["first_window"] = settings.get(_FIRST_WINDOW, 0)
            changes["lanes"] = settings.get("lanes", MOST_LANES)
            if _GROUPS not in settings:
                changes["group_edges"] = None
            elif order.group_edges is None:
                profile = self.selection.profile_before_cache().of_rows(self.selection.rows)
                changes["group_edges"] = followed_groups(profile)
        changed = type(self)(self.selection, replace(self.plan, order=replace(order, **changes)))
        return self if changed.settings() == self.settings() else changed

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        epoch = self.plan.epoch(spec.epoch, spec.world_size, spec.done_segments)
        key, last = (self.plan.order.seed, spec.epoch, len(spec.done_segments), spec.rank), epoch.steps - 1
        windows = self._open(epoch.windows(spec.rank, spec.first_step), spec, executor)
        # A short epoch still needs enough jobs to keep every thread or worker busy.
        longest = min(max(epoch.steps // (spec.worker_shard[1] * 2 * executor.depth), 1), batches_per_job)
        current = upcoming = next(windows, None)
        job: Job = []
        last_size = 0
        try:
            while (current := upcoming) is not None:
                steps, cache = current
                length = longest
                if cache.holds_rows:
                    # Jobs that are under way keep their window's buffers, so they must span only part of one.
                    length = min(max(len(steps) // (2 * (executor.depth + 1)), 1), longest)
                    cache.start(1.0)
                    if len(steps) > 2 * last_size:  # The last window was too short to hide this one's reads.
                        yield None
                    last_size = len(steps)
                spent = cache.finish()
                seconds = (("decode", spent),) if spent else ()
                # Allocate the next window once the jobs of the one before this are done, and its buffers are
                # free. Spread its decoding over the first 80% of the batches that remain.
                switch = min((executor.depth + 1) * length, len(steps) - 1)
                start = 0
                for place, (number, request) in enumerate(steps):
                    if place == switch:
                        upcoming = next(windows, None)
                    if place >= switch and upcoming is not None and cache.holds_rows:
                        upcoming[1].start(1.25 * (place - switch) / (len(steps) - switch))
                    rows = request.rows
                    if cache.holds_rows:
                        request = request._replace(cached=cache.take(slice(start, start + len(rows))))
                    job.append(
                        InFlight(request, BatchInfo(BatchKey(*key, number), rows, number == last), seconds)
                    )
                    start, seconds = start + len(rows), ()
                    # A job's rows must all lie in one window's buffers.
                    if len(job) == length or (
                        place == len(steps) - 1 and (request.cached or upcoming is None)
                    ):
                        yield job
                        job = []
        finally:
            for window in filter(None, (current, upcoming)):
                window[1].cancel()

    def _open(
        self, windows: Iterator[Window], spec: EpochSpec, executor: Executor
    ) -> Iterator[tuple[list[tuple[int, ReadRequest]], WindowRows]]:
        own, among = spec.worker_shard
        for first_step, batches, repeats in windows:
            marked = itertools.zip_longest(batches, repeats or ())
            steps = [
                (number, ReadRequest(self.selection.rows_at(positions), positions, {}, repeat))
                for number, (positions, repeat) in enumerate(marked, first_step)
                if number % among == own
            ]
            if steps:
                rows = np.concatenate([request.rows for _, request in steps])
                self.reader.watch_waste(rows)
                yield steps, WindowRows(self.reader.own_matrices, rows, executor)


class SamplerFeed(SelectionFeed):
    """Batches that a user's sampler lists. As under torch's DataLoader, sharding among ranks is its job."""

    def __init__(self, selection: Selection, sampler: Iterable[Any], seed: int) -> None:
        size = getattr(sampler, "batch_size", None)
        super().__init__(selection, size if isinstance(size, int) else None)
        self.sampler, self._seed = sampler, seed
        self.is_shuffled = not isinstance(getattr(sampler, "sampler", sampler), Sequence | SequentialSampler)

    def over(self, selection: Selection) -> Self:
        """Return the same batches of `selection`, which has the same cells."""
        return type(self)(selection, self.sampler, self._seed)

    def with_settings(self, settings: dict[str, int]) -> Self:
        seed = settings.get("sampler_seed", self._seed)
        return self if seed == self._seed else type(self)(self.selection, self.sampler, seed)

    def steps(self, spec: EpochSpec) -> int:
        if not isinstance(self.sampler, Sized):
            raise TypeError(f"The sampler, a {type(self.sampler).__name__}, has no length.")
        return len(self.sampler)

    def identity(self) -> dict[str, Any]:
        try:
            steps = self.steps(EpochSpec(0))
        except (TypeError, NotImplementedError):
            steps = None
        return {**self.selection.identity(), "steps": steps}

    def schedule(self, spec: EpochSpec, executor: Executor, batches_per_job: int) -> Schedule:
        # One batch a job, since a sampler may follow the training and should not run far ahead of it.
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(spec.epoch)
        with user_code(derive_seed("sampler", self._seed, spec.epoch)):
            lists = iter(self.sampler)
        own, among = spec.worker_shard
        for number in itertools.count():
            with user_code(derive_seed("sampler", self._seed, spec.epoch, number)):
                try:
                    listed = next(lists)
                except StopIteration:
                    return
            if number % among == own:
                positions = as_positions(listed, len(self.selection))
                rows = self.selection.rows_at(positions)
                info = BatchInfo(BatchKey(self._seed, spec.epoch, 0, spec.rank, number), rows)
                self.reader.watch_waste(rows)
                yield [InFlight(ReadRequest(rows, positions, {}), info)]


def fetch(selection: Selection, positions: Rows) -> Any:
    """Read one batch now, on the calling thread."""
    reader, request = selection.reader, ReadRequest(selection.rows_at(positions), positions, {})
    if isinstance(reader, DatasetReader):
        return reader.read(request)
    reader.watch_waste(request.rows)
    job, stages = [InFlight(request, BatchInfo(BatchKey()))], selection.fetch_stages
    index = device_index_of(stages)
    # Pinning for the current GPU would start a context there.
    with contextlib.nullcontext() if index is None else torch.cuda.device(index):
        for stage in stages:
            job = stage.run(job, Resources(device_index=index))
    return job[0].value
