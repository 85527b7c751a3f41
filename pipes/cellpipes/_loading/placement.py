"""Where each stage runs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cellpipes._loading.parts import Stage


class Run(NamedTuple):
    """Consecutive stages that run in one place within the training process."""

    place: Literal["threads", "inline", "device"]
    stages: tuple[Stage, ...]


def count_worker_stages(stages: Sequence[Stage]) -> int:
    """Count the leading stages that workers run. Data crosses sparse unless a user's stage needs it dense."""
    end = next((place for place, stage in enumerate(stages) if stage.stays_in_trainer), len(stages))
    needed = max((place + 1 for place in range(end) if stages[place].calls_user_code), default=0)
    return next((place for place in range(needed, end) if stages[place].inflates), end)


def fuse(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    fused: tuple[Stage, ...] = ()
    for stage in reversed(stages):
        fused = (*stage.followed_by(fused[0]), *fused[1:]) if fused else (stage,)
    return fused


def divide(stages: Sequence[Stage], *, use_threads: bool) -> list[Run]:
    """Group the training process's stages. Users' code and devices' queues need the iterating thread."""
    runs: list[Run] = []
    for stage in fuse(stages):
        if stage.leaves_host:
            use_threads = False
            runs.append(Run("device", (stage,)))
            continue
        place: Literal["threads", "inline"] = (
            "threads" if use_threads and not stage.calls_user_code else "inline"
        )
        earlier = runs.pop().stages if runs and runs[-1].place == place else ()
        runs.append(Run(place, (*earlier, stage)))
    return runs
