"""Feeds: what `.batch` and `.batch_from` put at the start of a pipe."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import SequentialSampler

from cellpipes._cache.matrices import PackedMatrix
from cellpipes._engine.feed import EpochSpec, Executor, Schedule
from cellpipes._engine.stage import BatchInfo, InFlight, Job
from cellpipes._feeds.selection import Selection, as_positions
from cellpipes._feeds.window_cache import WindowCache
from cellpipes._io.descriptors import release_files
from cellpipes._plan.epoch import Plan, Window
from cellpipes._plan.order import Order
from cellpipes._plan.seeds import derive_seed, digest
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import user_code
from cellpipes._stages.compile import compile_reader
from cellpipes._stages.readers import CellReader, DatasetReader, Reader, ReadRequest
from cellpipes._stages.schema import DescribedFeed, Schema, schema_of_catalog
from cellpipes._types import Rows


def describe_source(selection: Selection) -> str:
    name = "open" if selection.catalog else repr(selection.reader)
    part = "" if selection.rows is None else f" of {selection.n_rows:,}"
    place = f", cached {selection.cached_where}" if selection.cached_where else ""
    return f"{name}: {len(selection):,}{part} {'cells' if selection.catalog else 'items'}{place}"


def describe_order(order: Order) -> list[str]:
    if order.kind == "shuffle":
        return [f"shuffle(seed={order.seed}, block={order.block}, window={order.window})"]
    if order.kind == "sample":
        weighted = "" if order.cumulative_weights is None else ", weighted"
        return [f"sample({order.draws}, seed={order.seed}{weighted})"]
    return []


def schema_of(selection: Selection) -> Schema:
    return schema_of_catalog(selection.catalog, selection.assigned) if selection.catalog else Schema()


def fetch(selection: Selection, positions: Rows) -> Any:
    """Read one batch now, on the calling thread."""
    reader, request = selection.reader, ReadRequest(selection.rows_at(positions), positions, {})
    if isinstance(reader, DatasetReader):
        return reader.read(request)
    assert isinstance(reader, CellReader)
    reader.watch_waste(request.rows)
    job = [InFlight(request, BatchInfo((0, 0, 0, 0, 0)))]
    stages = compile_reader(reader)
    indices = [index for stage in stages if (index := stage.device_index()) is not None]
    # Pinning chooses a thread's GPU, and this gives the caller's own back afterwards.
    with torch.cuda.device(indices[0]) if indices else contextlib.nullcontext():
        for stage in stages:
            job = stage.run(job, Resources(device_index=indices[0] if indices else None))
    return job[0].value


class _SelectionFeed(DescribedFeed):
    def __init__(self, selection: Selection, batch_size: int | None) -> None:
        self.selection = selection
        self.reader: Reader = selection.reader
        self.schema = schema_of(selection)
        self.batch_size = batch_size
        self.n_rows = selection.n_rows

    def release(self) -> None:
        release_files()


class PlannedFeed(_SelectionFeed):
    """Batches that follow from the seed, the epoch and the ranks."""

    is_resumable = True

    def __init__(self, selection: Selection, plan: Plan) -> None:
        super().__init__(selection, min(plan.batching.size, plan.order.length(plan.count)))
        self.is_constant = selection.catalog is not None
        self.is_shuffled = plan.order.kind != "stored"
        self._plan = plan

    @property
    def plan(self) -> Plan:
        return self._plan

    def describe(self) -> list[str]:
        batching = self._plan.batching
        options = [str(batching.size)]
        options += ["drop_last=True"] * batching.drop_last
        options += [f"min_size={batching.min_size}"] * (batching.min_size > 1)
        options += [f"by={len(batching.group_names)} groups"] * (batching.groups is not None)
        return [
            describe_source(self.selection),
            *describe_order(self._plan.order),
            f"batch({', '.join(options)})",
        ]

    def steps(self, epoch: int, world_size: int) -> int:
        return self._plan.steps(epoch, world_size)

    def identity(self) -> dict[str, Any]:
        return dict(self._identity)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        order, batching = self._plan.order, self._plan.batching
        return {
            **self.selection.identity(),
            "order": order.kind,
            "draws": order.draws,
            "weights": None if order.cumulative_weights is None else digest(order.cumulative_weights),
            "size": batching.size,
            "drop_last": batching.drop_last,
            "min_size": batching.min_size,
            "by": None if batching.groups is None else digest(batching.groups),
        }

    def is_unchanging(self) -> bool:
        return self._is_unchanging

    @functools.cached_property
    def _is_unchanging(self) -> bool:
        # Data in memory belongs to the user, who may change it between epochs.
        matrices = self.reader.matrices.values()
        return self.is_constant and all(
            isinstance(each, PackedMatrix) or each.provenance() for each in matrices
        )

    def settings(self) -> dict[str, int]:
        order = self._plan.order
        return {"seed": order.seed, "block": order.block, "window": order.window}

    def automatic(self) -> frozenset[str]:
        return self._plan.order.automatic

    def with_settings(self, settings: dict[str, int]) -> "PlannedFeed":
        own = self.settings()
        changes: dict[str, Any] = {
            key: settings[key]
            for key in own
            if key in self.automatic() and settings.get(key, own[key]) != own[key]
        }
        if not changes:
            return self
        return PlannedFeed(self.selection, replace(self._plan, order=replace(self._plan.order, **changes)))

    def schedule(self, spec: EpochSpec, executor: Executor, most_batches: int) -> Schedule:
        epoch = self._plan.epoch(spec.epoch, spec.world_size, spec.done_segments)
        key, last = (self._plan.order.seed, spec.epoch, len(spec.done_segments), spec.rank), epoch.steps - 1
        windows = self._open(epoch.windows(spec.rank, spec.first_step), spec, executor)
        # A short epoch still needs enough jobs to keep the whole crew busy.
        longest = min(max(epoch.steps // (spec.worker_shard[1] * 2 * executor.depth), 1), most_batches)
        current = upcoming = next(windows, None)
        job: Job = []
        try:
            while (current := upcoming) is not None:
                steps, cache = current
                length = longest
                if cache.holds_rows:
                    # Jobs that are under way keep their window's buffers, so they must span only part of one.
                    length = min(max(len(steps) // (2 * (executor.depth + 1)), 1), longest)
                    cache.start(1.0)
                    yield None
                spent = cache.finish()
                seconds = (("decode", spent),) if spent else ()
                # Allocate the next window once the jobs of the one before this are done, and its buffers are
                # free. Spread its decoding over the first 80% of the batches that remain.
                switch = min((executor.depth + 1) * length, len(steps) - 1)
                start = 0
                for place, (number, positions, rows) in enumerate(steps):
                    if place == switch:
                        upcoming = next(windows, None)
                    if place >= switch and upcoming is not None and cache.holds_rows:
                        upcoming[1].start(1.25 * (place - switch) / (len(steps) - switch))
                    cached = cache.take(slice(start, start + len(rows))) if cache.holds_rows else {}
                    job.append(
                        InFlight(
                            ReadRequest(rows, positions, cached),
                            BatchInfo((*key, number), rows, number == last),
                            seconds,
                        )
                    )
                    start, seconds = start + len(rows), ()
                    # A job's rows must all lie in one window's buffers.
                    if len(job) == length or (place == len(steps) - 1 and (cached or upcoming is None)):
                        yield job
                        job = []
        finally:
            for window in filter(None, (current, upcoming)):
                window[1].cancel()

    def _open(
        self, windows: Iterator[Window], spec: EpochSpec, executor: Executor
    ) -> Iterator[tuple[list[tuple[int, Rows, Rows]], WindowCache]]:
        own, among = spec.worker_shard
        for window in windows:
            steps = [
                (number, positions, self.selection.rows_at(positions))
                for number, positions in enumerate(window.batches, window.first_step)
                if number % among == own
            ]
            if steps:
                rows = np.concatenate([rows for _, _, rows in steps])
                reader = self.selection.reader
                if isinstance(reader, CellReader):
                    reader.watch_waste(rows)
                yield steps, WindowCache(reader.matrices, rows, executor)


class SamplerFeed(_SelectionFeed):
    """Batches that a user's sampler lists. As under torch's DataLoader, sharding among ranks is its job."""

    is_resumable = False
    is_constant = False

    def __init__(self, selection: Selection, sampler: Iterable[Any], seed: int) -> None:
        size = getattr(sampler, "batch_size", None)
        super().__init__(selection, size if isinstance(size, int) else None)
        self._sampler, self._seed = sampler, seed
        self.is_shuffled = not isinstance(getattr(sampler, "sampler", sampler), Sequence | SequentialSampler)

    def with_settings(self, settings: dict[str, int]) -> "SamplerFeed":
        seed = settings.get("sampler_seed", self._seed)
        return self if seed == self._seed else SamplerFeed(self.selection, self._sampler, seed)

    def describe(self) -> list[str]:
        return [describe_source(self.selection), f"batch_from({type(self._sampler).__name__})"]

    def steps(self, epoch: int, world_size: int) -> int:
        if not isinstance(self._sampler, Sized):
            raise TypeError(f"The sampler, a {type(self._sampler).__name__}, has no length.")
        return len(self._sampler)

    def identity(self) -> dict[str, Any]:
        try:
            steps = self.steps(0, 1)
        except (TypeError, NotImplementedError):
            steps = None
        return {**self.selection.identity(), "steps": steps}

    def schedule(self, spec: EpochSpec, executor: Executor, most_batches: int) -> Schedule:
        # One batch a job, since a sampler may follow the training and should not run far ahead of it.
        for sampler in (self._sampler, getattr(self._sampler, "sampler", None)):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(spec.epoch)
        with user_code(derive_seed("sampler", self._seed, spec.epoch)):
            lists = iter(self._sampler)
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
                step = BatchInfo((self._seed, spec.epoch, 0, spec.rank, number), rows)
                if isinstance(self.reader, CellReader):
                    self.reader.watch_waste(rows)
                yield [InFlight(ReadRequest(rows, positions, {}), step)]
