"""The epoch counter, which every way of iterating a pipe uses, and the checkpoint format of its position."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cellpipes._engine.ranks import differences
from cellpipes._engine.stage import EpochSpec, Feed, Stage
from cellpipes._plan.epoch import EpochSegment
from cellpipes._plan.order import PLAN_VERSION
from cellpipes._plan.seeds import abridge, derive_seed

FORMAT_VERSION = 1
# Part of the format: with another value, old states of large pipes would no longer match.
_IDENTITY_BYTES = 3000
# Added to the epoch for each further pass within it, as under `.cycle()`, so that each has a new order.
NEXT_PASS = 1 << 32


class Position(NamedTuple):
    epoch: int = 0
    # The steps that were taken in the epoch, for each stretch that ran on one number of ranks.
    segments: tuple[EpochSegment, ...] = ()
    finished: bool = False

    @classmethod
    def after(cls, spec: EpochSpec, steps: int, finished: bool) -> "Position":
        """Return the position after this many steps of the segment that `spec` runs."""
        return cls(spec.epoch, (*spec.done_segments, EpochSegment(spec.world_size, steps)), finished)

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    def spec(self, rank: int, world_size: int, seed: int) -> EpochSpec:
        """Continue the last segment on the same number of ranks, or else begin a new one."""
        if self.segments and self.segments[-1].world_size == world_size:
            return EpochSpec(
                self.epoch, rank, world_size, self.segments[:-1], self.segments[-1].steps, seed=seed
            )
        return EpochSpec(self.epoch, rank, world_size, self.segments, seed=seed)


class EpochCounter:
    """Holds the epoch and the position in it, and the rules by which `iter`, `set` and `load` move them.

    An iterator takes its position at its first batch, because trainers call `set_epoch` after `iter`.
    """

    def __init__(self) -> None:
        # The position, or the arguments of `Position.after`. Few batches are asked for theirs.
        self._position: Position | tuple[EpochSpec, int, bool] = Position()
        # The next iterator moves on from `position`.
        self._advance_on_iter = False
        # A checkpoint's position, which holds until a batch is asked for.
        self._loaded: Position | None = None
        # The epoch that `set` chose while another was running.
        self._queued: int | None = None
        self._running = False
        self._passes = 0
        # `set` or `load` has chosen the start of an epoch for the next iterator.
        self.is_start_chosen = False

    @property
    def position(self) -> Position:
        """What a checkpoint records."""
        return self._position if isinstance(self._position, Position) else Position.after(*self._position)

    @property
    def upcoming(self) -> int:
        return self.position.epoch + self._advance_on_iter if self._queued is None else self._queued

    @property
    def current(self) -> int:
        """The running epoch, or else the upcoming one."""
        return self.position.epoch if self._running else self.upcoming

    def set(self, epoch: int) -> None:
        if (epoch := operator.index(epoch)) < 0:
            raise ValueError(f"The epoch must be 0 or more, not {epoch}.")
        if self._running and not self.position.finished:
            self._queued, self.is_start_chosen = epoch, True
            return
        self._queued, self._running = None, False
        if self._loaded is not None and epoch != self._loaded.epoch:
            self._loaded = None
        self._position, self._advance_on_iter = self._loaded or Position(epoch), False
        self.is_start_chosen = not self.position.segments

    def load(self, position: Position) -> None:
        self._position = self._loaded = position
        self.is_start_chosen = position.finished or not position.segments
        self._advance_on_iter, self._queued, self._running = position.finished, None, False

    def on_iter(self) -> None:
        """Account for a call of `iter`."""
        self.is_start_chosen, self._passes = False, 0
        if self._advance_on_iter:
            self._position = Position(self.upcoming)
        self._advance_on_iter, self._queued, self._running = self._loaded is None, None, False

    def begin(self) -> Position:
        self._advance_on_iter, self._loaded, self._running = True, None, True
        return self.position

    def next_pass(self) -> int:
        """Return the number by which to shuffle a pass over the data. That of the first is the epoch."""
        self._passes += 1
        return self.position.epoch + (self._passes - 1) * NEXT_PASS

    def on_batch(self, spec: EpochSpec, steps: int, is_last: bool = False) -> None:
        self._position = spec, steps, is_last

    def finish(self) -> None:
        if self._running:
            self._position, self._running = self.position._replace(finished=True), False


def identity_of(feed: Feed, stages: Sequence[Stage]) -> dict[str, Any]:
    """Return what ranks and checkpoints must agree on, apart from the settings.

    A state stays under 4 KB: if the entries do not all fit, the longest share one digest.
    """
    options = filter(None, (stage.identity() for stage in stages))
    identity = {**feed.identity(), "transforms": abridge(" ".join(options))}
    texts = {key: json.dumps({key: value}) for key, value in identity.items()}
    room, folded = _IDENTITY_BYTES, {}
    for key in sorted(texts, key=lambda key: (len(texts[key]), key)):
        room -= len(texts[key])
        if room < 0:
            folded[key] = texts[key]
    kept = {key: value for key, value in identity.items() if key not in folded}
    return {**kept, "other entries": f"{derive_seed(*folded.values()):016x}"} if folded else kept


def write_state(position: Position, settings: dict[str, int], identity: dict[str, Any]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "plan_version": PLAN_VERSION,
        "epoch": position.epoch,
        "legs": [list(segment) for segment in position.segments],
        "finished": position.finished,
        "settings": settings,
        "identity": identity,
    }


def read_state(
    state: Mapping[str, Any], feed: Feed, identity: dict[str, Any]
) -> tuple[Position, dict[str, int]]:
    """Return the position and settings in a state, if it is whole and comes from this feed and identity."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise ValueError(
            "This is not a state from a cellpipes Loader's state_dict(): it has no format_version."
        )
    for key, known in (("format_version", FORMAT_VERSION), ("plan_version", PLAN_VERSION)):
        if state.get(key) != known:
            raise ValueError(
                f"The state has {key} {state.get(key)!r}, and this release reads {known}. Upgrade cellpipes."
            )
    try:
        segments = tuple(EpochSegment(whole(ranks, 1), whole(steps, 1)) for ranks, steps in state["legs"])
        settings = {
            key: whole(value, None if key == "seed" else 1) for key, value in state["settings"].items()
        }
        position = Position(whole(state["epoch"], 0), segments, state["finished"])
        if not isinstance(position.finished, bool):
            raise ValueError(f"{position.finished!r} is not a bool")
        theirs = {**state["identity"], **settings}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The loader's state is damaged: {error!r}.") from error
    here = {**identity, **feed.with_settings(settings).settings()}
    for key in [key for key, text in theirs.items() if key in here and " features, unnamed" in str(text)]:
        # The release that wrote the state may not have read the names, as of a loom attribute's fields.
        here[key] = re.sub(r"(?<= features, )\w+", "unnamed", here[key], count=1)
    if found := differences(theirs, here, "in the state", "in this pipe"):
        raise ValueError(f"The state comes from other data or options:{found}")
    return position, settings


def whole(value: Any, least: int | None) -> int:
    if not isinstance(value, int) or (least is not None and value < least):
        raise ValueError(f"{value!r} is not a valid count")
    return value
