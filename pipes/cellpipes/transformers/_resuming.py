"""The loader's position in a `Trainer`'s checkpoint.

A pipe with a sampler or a third-party stage has no position. Its checkpoint holds what fixes its order, and
`Trainer` reads and drops the batches that it has trained on.
"""

import json
import math
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from cellpipes._api.loader import Loader
from cellpipes._engine.checkpoint import read_state
from cellpipes._engine.ranks import differences
from cellpipes._errors import warn

_STATE_FILE = "cellpipes_loader.json"
_ORDER_FILE = "cellpipes_order.json"
_BEGIN_ANEW = "set ignore_data_skip=True to begin an epoch anew"


def save_position(loader: Loader, checkpoint: str, accumulation_steps: int) -> None:
    session = loader.datapipe
    if session.has_position:
        Path(checkpoint, _STATE_FILE).write_text(json.dumps(loader.state_dict()))
        return
    position = session.epochs.position
    state = {
        "epoch": position.epoch,
        "steps": sum(segment.steps for segment in position.segments),
        "layout": _layout(loader, accumulation_steps),
        "order": session.order_state(),
    }
    Path(checkpoint, _ORDER_FILE).write_text(json.dumps(state))


def load_position(loader: Loader, checkpoint: str, accumulation_steps: int) -> int:
    """Prepare the loader to continue the checkpoint's run, and return the steps that it has moved past."""
    progress = _read(checkpoint, "trainer_state.json")
    # Trainer finds its own place from the optimizer's steps, as if every epoch had been like today's.
    epoch, updates = 0, progress["global_step"]
    if has_length(loader):
        epoch, updates = divmod(updates, max(-(-len(loader) // accumulation_steps), 1))
    due = (epoch, updates * accumulation_steps)

    if Path(checkpoint, _STATE_FILE).is_file():
        state = _read(checkpoint, _STATE_FILE)
        loader.load_state_dict(state)
        position = read_state(state)[0]
        steps = 0 if position.finished else sum(segment.steps for segment in position.segments)
        if (steps and loader.datapipe.steps_left() is not None) or (loader.epoch, steps) != due:
            raise _misplaced(checkpoint, (loader.epoch, steps), due)
        return steps

    if Path(checkpoint, _ORDER_FILE).is_file():
        _load_order(loader, checkpoint, accumulation_steps, due)
    elif updates and not _may_be_same_run(loader, progress["epoch"], due):
        raise ValueError(
            f"{checkpoint} is from the middle of an epoch and has no position of a cellpipes loader, so "
            "skipping batches could repeat and lose cells. Resume from the end of an epoch, or "
            f"{_BEGIN_ANEW}."
        )
    if updates and loader.datapipe.has_random_sampler:
        raise ValueError(
            f"{checkpoint} is from the middle of an epoch, and the sampler of .batch_from() may not list "
            "that epoch's batches again, so cells could be repeated and lost. Use .batch(), resume from the "
            f'end of an epoch (save_strategy="epoch"), or {_BEGIN_ANEW}.'
        )
    if updates:
        warn(
            f"This pipe has no position, so Trainer reads the {due[1]:,} batches that it skips, which may be "
            "slow. A pipe of .batch() and cellpipes' own stages reads none."
        )
    return 0


def _load_order(loader: Loader, checkpoint: str, accumulation_steps: int, due: tuple[int, int]) -> None:
    state, layout = _read(checkpoint, _ORDER_FILE), _layout(loader, accumulation_steps)
    if found := differences(state["layout"], layout, "in the checkpoint", "here"):
        raise ValueError(
            f"{checkpoint} counts its steps otherwise:{found}\nUse its values, or {_BEGIN_ANEW}."
        )
    loader.datapipe.load_order_state(state["order"])
    saved = (state["epoch"], state["steps"])
    if due != (saved if saved[1] != layout["steps in an epoch"] else (saved[0] + 1, 0)):
        raise _misplaced(checkpoint, saved, due)


def _may_be_same_run(loader: Loader, epochs_done: float, due: tuple[int, int]) -> bool:
    """Check what can be checked of a checkpoint from a release that saved nothing for such a pipe."""
    if loader.datapipe.has_position or loader.datapipe.has_drawn_seed:
        return False
    return (
        math.isclose(epochs_done, due[0] + due[1] / len(loader)) if has_length(loader) else epochs_done <= 1
    )


def _layout(loader: Loader, accumulation_steps: int) -> dict[str, int | None]:
    return {
        "ranks": loader.datapipe.world_size,
        "gradient_accumulation_steps": accumulation_steps,
        "steps in an epoch": len(loader) if has_length(loader) else None,
    }


def _read(checkpoint: str, name: str) -> Any:
    return json.loads(Path(checkpoint, name).read_text())


def _misplaced(checkpoint: str, saved: tuple[int, int], due: tuple[int, int]) -> ValueError:
    return ValueError(
        f"{checkpoint} was saved after batch {saved[1]} of epoch {saved[0]}, and Trainer would continue "
        f"after batch {due[1]} of epoch {due[0]}, on today's ranks. Resume with the same number of ranks and "
        f"gradient_accumulation_steps, and a pipe that has a length, or {_BEGIN_ANEW}."
    )
