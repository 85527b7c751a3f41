"""Feeds: what `.batch` and `.batch_from` put at the start of a pipe."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from cellpipes._loading.lookahead import Items
from cellpipes._loading.parts import Crew, Item, Step, Turn
from cellpipes._plan.epoch import Plan, Window
from cellpipes._plan.order import Order
from cellpipes._plan.randomness import derive_seed, digest
from cellpipes._runtime.seeding import user_code
from cellpipes._sources.arguments import as_positions
from cellpipes._sources.readers import Request
from cellpipes._sources.selection import Selection
from cellpipes._sources.windows import WindowCache
from cellpipes._stages.schema import DescribedFeed, Schema, schema_of_catalog
from cellpipes._storage import release_files
from cellpipes._storage.matrix import Rows


def describe_source(selection: Selection) -> str:
    name = "open" if selection.catalog else repr(selection.reader)
    part = "" if selection.rows is None else f" of {selection.n_rows:,}"
    return f"{name}: {len(selection):,}{part} {'cells' if selection.catalog else 'items'}"


def describe_order(order: Order) -> list[str]:
    if order.kind == "shuffle":
        return [f"shuffle(seed={order.seed}, block={order.block}, window={order.window})"]
    if order.kind == "sample":
        weighted = "" if order.cumulative_weights is None else ", weighted"
        return [f"sample({order.draws}, seed={order.seed}{weighted})"]
    return []


def schema_of(selection: Selection) -> Schema:
    return schema_of_catalog(selection.catalog, selection.assigned) if selection.catalog else Schema()


class _SelectionFeed(DescribedFeed):
    def __init__(self, selection: Selection, batch_size: int | None) -> None:
        self.selection = selection
        self.reader = selection.reader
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
        self._plan = plan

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

    def schedule(self, turn: Turn, crew: Crew) -> Items:
        epoch = self._plan.epoch(turn.epoch, turn.world_size, turn.earlier)
        key = (self._plan.order.seed, turn.epoch, len(turn.earlier), turn.rank)
        windows = self._open(epoch.windows(turn.rank, turn.first_step), turn, crew)
        current = upcoming = next(windows, None)
        try:
            while (current := upcoming) is not None:
                steps, cache = current
                spent = cache.finish()
                seconds = (("decode", spent),) if spent else ()
                # Once the last window's batches are done, the next can take over its buffers.
                switch = min(crew.depth + 1, len(steps) - 1)
                start = 0
                for place, (number, positions, rows) in enumerate(steps):
                    if place == switch:
                        upcoming = next(windows, None)
                    if place >= switch and upcoming is not None:
                        upcoming[1].start(1.25 * (place - switch) / (len(steps) - switch))
                    request = Request(rows, positions, cache.take(slice(start, start + len(rows))))
                    yield Item(request, Step((*key, number), rows, number == epoch.steps - 1), seconds)
                    start, seconds = start + len(rows), ()
        finally:
            for window in filter(None, (current, upcoming)):
                window[1].cancel()

    def _open(
        self, windows: Iterator[Window], turn: Turn, crew: Crew
    ) -> Iterator[tuple[list[tuple[int, Rows, Rows]], WindowCache]]:
        own, among = turn.share
        for window in windows:
            steps = [
                (number, positions, self.selection.rows_at(positions))
                for number, positions in enumerate(window.batches, window.first_step)
                if number % among == own
            ]
            if steps:
                rows = np.concatenate([rows for _, _, rows in steps])
                yield steps, WindowCache(self.selection.reader.matrices, rows, crew)


class SamplerFeed(_SelectionFeed):
    """Batches that a user's sampler lists. As under torch's DataLoader, sharding among ranks is its job."""

    is_resumable = False
    is_constant = False

    def __init__(self, selection: Selection, sampler: Iterable[Any], seed: int) -> None:
        size = getattr(sampler, "batch_size", None)
        super().__init__(selection, size if isinstance(size, int) else None)
        self._sampler, self._seed = sampler, seed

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

    def schedule(self, turn: Turn, crew: Crew) -> Items:
        for sampler in (self._sampler, getattr(self._sampler, "sampler", None)):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(turn.epoch)
        with user_code(derive_seed("sampler", self._seed, turn.epoch)):
            lists = iter(self._sampler)
        own, among = turn.share
        for number in itertools.count():
            with user_code(derive_seed("sampler", self._seed, turn.epoch, number)):
                try:
                    listed = next(lists)
                except StopIteration:
                    return
            if number % among == own:
                positions = as_positions(listed, len(self.selection))
                rows = self.selection.rows_at(positions)
                yield Item(
                    Request(rows, positions, {}), Step((self._seed, turn.epoch, 0, turn.rank, number), rows)
                )
