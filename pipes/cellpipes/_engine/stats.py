"""How fast an epoch went, and where the time was spent."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from cellpipes._engine.stage import InFlight


@dataclass(frozen=True)
class Stats:
    """Figures for this rank's current or last epoch.

    Attributes
    ----------
    cells, batches : int
        What was delivered. Third-party datapipes count no cells.
    seconds : float
        From the request for the first batch to the last request.
    wait_seconds : float
        The part of `seconds` in which the training loop waited for a batch.
    stage_seconds : dict
        Time in each stage, summed over threads and workers, so it can exceed `seconds`. Stages that
        are fused into one pass share its time equally.
    """

    cells: int
    batches: int
    seconds: float
    wait_seconds: float
    stage_seconds: dict[str, float]

    @property
    def cells_per_second(self) -> float:
        return self.cells / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        """The share of the time in which the training loop waited for data."""
        return self.wait_seconds / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        stages = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in self.stage_seconds.items())
        return (
            f"{self.cells:,} cells in {self.batches:,} batches and {self.seconds:.3f} s: "
            f"{self.cells_per_second:,.0f} cells/s, {self.wait_share:.1%} waiting for data ({stages})"
        )


class StatsRecorder:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._cells = self._batches = 0
        self._began: float | None = None
        self._seconds = self._waited = 0.0
        self._stages: dict[str, float] = {}

    def expect(self, names: Iterable[str]) -> None:
        """List these stages, even those that take no time because another does their work."""
        self._stages = dict.fromkeys(names, 0.0) | self._stages

    def add_work(self, batch: InFlight) -> None:
        self._cells += 0 if batch.info.rows is None else len(batch.info.rows)
        for name, seconds in batch.timings:
            self._stages[name] = self._stages.get(name, 0.0) + seconds

    def add_wait(self, since: float, batches: int) -> None:
        now = time.perf_counter()
        if self._began is None:
            self._began = since
        self._batches += batches
        self._waited += now - since
        self._seconds = now - self._began

    def stats(self) -> Stats:
        return Stats(self._cells, self._batches, self._seconds, self._waited, dict(self._stages))
