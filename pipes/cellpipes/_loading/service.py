"""The reading service."""

import multiprocessing
import operator
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._loading.engine import Staffing
from cellpipes._loading.ranks import explicit_ranks
from cellpipes._loading.session import Session
from cellpipes._loading.torchdata import DemandDrivenService


class ReadingService(DemandDrivenService):
    """A `MultiProcessingReadingService` that gives one order for any number of workers, and never hangs.

    `Loader` makes one for you, and describes the parameters. It also serves a stock `DataLoader2`.
    """

    def __init__(
        self,
        workers: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        start_method: str | None = None,
        timeout: float | None = None,
        threads: int | None = None,
    ) -> None:
        self._session: Session | None = None
        if operator.index(workers) < 0:
            raise ValueError(f"workers must be 0 or more, not {workers}.")
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads must be 1 or more, or None, not {threads}.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout}.")
        methods = multiprocessing.get_all_start_methods()
        if start_method not in (None, *methods):
            raise ValueError(f"start_method must be one of {methods}, not {start_method!r}.")
        super().__init__(workers, start_method)
        self._staffing = Staffing(workers, threads, start_method, timeout)
        self._ranks = explicit_ranks(rank, world_size)

    def initialize(self, datapipe: IterDataPipe[Any]) -> Session:
        """Take over a graph. Its workers start with the first epoch."""
        self._session = Session(datapipe, self._staffing, self._ranks)
        return self._session

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> None:
        """Take DataLoader2's seed for other people's random stages, once: each epoch's derives from it."""
        if self._session is not None and self._session.seed is None:
            self._session.seed = seed_generator.generate_shared_seed()

    def finalize(self) -> None:
        """Stop the workers and threads."""
        if self._session is not None:
            self._session.stop()
