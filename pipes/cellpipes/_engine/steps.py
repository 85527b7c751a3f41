"""Where a loader with `steps=` stands in its data.

Such a loader's `EpochCounter` counts iterations of `steps` batches, since those are the epochs that a trainer
sees. The data's own epochs run on beneath them.
"""

from collections.abc import Mapping
from typing import Any

from cellpipes._engine.epochs import Position, whole
from cellpipes._plan.epoch import EpochSegment, Plan


class StepCounter:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        # The position in the data, the iteration that has reached it, and its steps so far and to come.
        self.position = Position()
        self._iteration, self._taken, self.left = 0, 0, steps

    def begin(self, start: Position, plan: Plan | None, world_size: int) -> None:
        """Go to the data at which an iteration starts, or goes on."""
        self.position, self.left = self._locate(start, plan, world_size), self.steps - start.steps
        self._iteration, self._taken = start.epoch, start.steps

    def on_batch(self, position: Position) -> None:
        self.position, self._taken, self.left = position, self._taken + 1, self.left - 1

    def state(self, now: Position, plan: Plan | None, world_size: int) -> tuple[Position, dict[str, int]]:
        """Return the position in the data, and what a checkpoint needs besides."""
        entry = {"iteration": now.epoch, "taken": now.steps, "left": self.steps - now.steps}
        return self._locate(now, plan, world_size), entry

    def load(self, position: Position, state: Mapping[str, Any]) -> Position:
        """Take a checkpoint's place, and return it as the `EpochCounter` counts. `steps` may have changed."""
        try:
            iteration, taken, left = (whole(state["steps"][key], 0) for key in ("iteration", "taken", "left"))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The loader's state is damaged: {error!r}.") from error
        self.position, self._iteration, self.left = position, iteration, left
        self._taken = min(taken, self.steps)
        return Position(iteration, (EpochSegment(1, self._taken),) if taken else ())

    def _locate(self, start: Position, plan: Plan | None, world_size: int) -> Position:
        if plan is None:
            # The lengths of the epochs are unknown, but no iteration takes more of them than it has steps.
            return Position(start.epoch * self.steps)
        if (start.epoch, start.steps) == (self._iteration, self._taken):
            return self.position
        if start.epoch <= self._iteration:
            return _advance(Position(), start.epoch * self.steps, plan, world_size)
        skipped = self.left + (start.epoch - self._iteration - 1) * self.steps
        return _advance(self.position, skipped, plan, world_size)


def _advance(position: Position, steps: int, plan: Plan, world_size: int) -> Position:
    """Return the position so many steps later."""
    while steps:
        position = Position(position.epoch + 1) if position.finished else position
        spec = position.spec(0, world_size, 0)
        if spec.done_segments:
            length = plan.epoch(spec.epoch, world_size, spec.done_segments).steps
        elif not (length := plan.steps(spec.epoch, world_size)):
            raise no_steps(spec.epoch, world_size)
        if plan.has_equal_epochs and not position.segments and steps >= length:
            position, steps = Position(position.epoch + steps // length), steps % length
        else:
            reached = min(spec.first_step + steps, length)
            position, steps = (
                Position.after(spec, reached, reached == length),
                steps + spec.first_step - reached,
            )
    return position


def no_steps(epoch: int, world_size: int) -> ValueError:
    return ValueError(
        f"Epoch {epoch} of this pipe has no batches on {world_size} rank(s), so it cannot give steps=. With "
        "drop_last=True, a step needs a full batch for each rank: lower the batch size, or leave that out."
    )
