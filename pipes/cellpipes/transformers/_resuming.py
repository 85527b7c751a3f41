"""The loader's position in a `Trainer`'s checkpoint."""

import json
import warnings
from contextlib import suppress
from pathlib import Path

from cellpipes._api.loader import Loader
from cellpipes._engine.checkpoint import read_state

_STATE_FILE = "cellpipes_loader.json"


def save_position(loader: Loader, checkpoint: str) -> None:
    with suppress(TypeError):  # A sampler or a third-party stage decides the batches.
        state = json.dumps(loader.state_dict())
        Path(checkpoint, _STATE_FILE).write_text(state)


def load_position(loader: Loader, checkpoint: str, accumulation_steps: int) -> int:
    """Move the loader to the checkpoint's position, and return the steps that it took in that epoch."""
    if not Path(checkpoint, _STATE_FILE).is_file():
        warnings.warn(
            f"{checkpoint} has no position of a cellpipes loader, so Trainer reads the batches that it "
            "skips. They are those that it trained on only if the data and seed= are the same.",
            stacklevel=1,
        )
        return 0
    state = json.loads(Path(checkpoint, _STATE_FILE).read_text())
    loader.load_state_dict(state)
    position = read_state(state)[0]
    steps = 0 if position.finished else sum(segment.steps for segment in position.segments)

    # Trainer finds its own place from the optimizer's steps, as if every epoch had been like today's.
    global_step = json.loads(Path(checkpoint, "trainer_state.json").read_text())["global_step"]
    epoch, updates = divmod(global_step, max(-(-len(loader) // accumulation_steps), 1))
    on_other_ranks = steps and loader.datapipe.steps_left() is not None
    if on_other_ranks or (epoch, updates * accumulation_steps) != (loader.epoch, steps):
        raise ValueError(
            f"{checkpoint} was saved after batch {steps} of epoch {loader.epoch}, and Trainer would continue "
            f"after batch {updates * accumulation_steps} of epoch {epoch}, on today's ranks. Resume with the "
            "same number of ranks and gradient_accumulation_steps, or set ignore_data_skip=True to begin an "
            "epoch anew."
        )
    return steps
