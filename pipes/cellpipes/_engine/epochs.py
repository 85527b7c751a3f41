"""Count the epochs of a loader, a pipe or a dataset."""

from dataclasses import replace

from cellpipes._engine.checkpoint import Position


class EpochCounter:
    """Holds the epoch and the position in it, and the rules by which `iter`, `set` and `load` move them.

    An iterator takes its position at its first batch, because trainers call `set_epoch` after `iter`.
    """

    def __init__(self) -> None:
        # What a checkpoint records.
        self.position = Position()
        # The next iterator moves on from `position`.
        self._advance_on_iter = False
        # A checkpoint's position, which holds until a batch is asked for.
        self._loaded: Position | None = None
        # The epoch that `set` chose while another was running.
        self._queued: int | None = None
        self._running = False
        # `set` or `load` has chosen the start of an epoch for the next iterator.
        self.is_start_chosen = False

    @property
    def upcoming(self) -> int:
        return self.position.epoch + self._advance_on_iter if self._queued is None else self._queued

    @property
    def current(self) -> int:
        """The running epoch, or else the upcoming one."""
        return self.position.epoch if self._running else self.upcoming

    def set(self, epoch: int) -> None:
        if self._running and not self.position.finished:
            self._queued, self.is_start_chosen = epoch, True
            return
        self._queued, self._running = None, False
        if self._loaded is not None and epoch != self._loaded.epoch:
            self._loaded = None
        self.position, self._advance_on_iter = self._loaded or Position(epoch), False
        self.is_start_chosen = not self.position.segments

    def load(self, position: Position) -> None:
        self.position = self._loaded = position
        self.is_start_chosen = position.finished or not position.segments
        self._advance_on_iter, self._queued, self._running = position.finished, None, False

    def on_iter(self) -> None:
        """Account for a call of `iter`."""
        self.is_start_chosen = False
        if self._advance_on_iter:
            self.position = Position(self.upcoming)
        self._advance_on_iter, self._queued, self._running = self._loaded is None, None, False

    def begin(self) -> Position:
        self._advance_on_iter, self._loaded, self._running = True, None, True
        return self.position

    def on_batch(self, position: Position) -> None:
        self.position = position

    def finish(self) -> None:
        if self._running:
            self.position, self._running = replace(self.position, finished=True), False
