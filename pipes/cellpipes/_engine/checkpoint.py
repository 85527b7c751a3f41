"""Where a loader is in its run, and the checkpoint format that records it."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cellpipes._engine.feed import EpochSpec, Feed
from cellpipes._engine.ranks import differences
from cellpipes._engine.stage import Stage
from cellpipes._plan.epoch import EpochSegment
from cellpipes._plan.order import PLAN_VERSION
from cellpipes._plan.seeds import abridge, derive_seed

FORMAT_VERSION = 1
# Part of the format: with another value, old states of large pipes would no longer match.
_IDENTITY_BYTES = 3000


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    segments: tuple[EpochSegment, ...] = ()
    finished: bool = False

    def spec(self, rank: int, world_size: int, seed: int) -> EpochSpec:
        """Continue the last segment on the same number of ranks, or else begin a new one."""
        if self.segments and self.segments[-1].world_size == world_size:
            return EpochSpec(
                self.epoch, rank, world_size, self.segments[:-1], self.segments[-1].steps, seed=seed
            )
        return EpochSpec(self.epoch, rank, world_size, self.segments, seed=seed)


def as_epoch(epoch: int) -> int:
    if operator.index(epoch) < 0:
        raise ValueError(f"The epoch must be 0 or more, not {epoch}.")
    return operator.index(epoch)


def identity_of(feed: Feed, stages: Sequence[Stage]) -> dict[str, Any]:
    """Return what ranks and checkpoints must agree on, apart from the settings."""
    options = [identity for stage in stages if (identity := stage.identity())]
    return condense({**feed.identity(), "transforms": abridge(" ".join(options))})


def condense(identity: dict[str, Any]) -> dict[str, Any]:
    """Keep a state under 4 KB: if the entries do not all fit, the longest share one digest."""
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


def read_state(state: Mapping[str, Any]) -> tuple[Position, dict[str, int], dict[str, Any]]:
    """Return the position, settings and identity in a state, or say why it cannot be read."""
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
        segments = tuple(
            EpochSegment(_whole(world_size, 1), _whole(steps, 1)) for world_size, steps in state["legs"]
        )
        settings = {
            name: _whole(value, None if name == "seed" else 1) for name, value in state["settings"].items()
        }
        position = Position(_whole(state["epoch"], 0), segments, state["finished"])
        if not isinstance(position.finished, bool):
            raise ValueError(f"{position.finished!r} is not a bool")
        return position, settings, dict(state["identity"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The loader's state is damaged: {error!r}.") from error


def check_state(
    state: Mapping[str, Any], feed: Feed, identity: dict[str, Any]
) -> tuple[Position, dict[str, int]]:
    """Return the position and settings in a state, if it comes from this feed and identity."""
    position, settings, theirs = read_state(state)
    here = {**identity, **feed.with_settings(settings).settings()}
    if found := differences({**theirs, **settings}, here, "in the state", "in this pipe"):
        raise ValueError(f"The state comes from other data or options:{found}")
    return position, settings


def _whole(value: Any, least: int | None) -> int:
    if not isinstance(value, int) or (least is not None and value < least):
        raise ValueError(f"{value!r} is not a valid count")
    return value
