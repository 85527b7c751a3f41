"""The reading service."""

import multiprocessing
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterDataPipe

from cellpipes._api.hints import with_hints
from cellpipes._engine.engine import ExecutionOptions
from cellpipes._engine.ranks import Sharding
from cellpipes._torch.session import Session
from cellpipes._torch.torchdata import ServiceBase

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

# Far above any machine's CPUs. Each worker or thread holds memory for its batches.
_MOST_WORKERS = 1024


class ReadingService(ServiceBase):
    """A `MultiProcessingReadingService` that gives one order for any number of workers, and never hangs.

    `Loader` makes one for you, and describes the parameters. It also serves a stock `DataLoader2`.
    """

    # On the class, since a module's globals are gone by the time that this is true.
    _is_finalizing = staticmethod(sys.is_finalizing)
    _session: Session | None = None

    @with_hints
    def __init__(
        self,
        workers: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: "ProcessGroup | None" = None,
        mesh: "DeviceMesh | None" = None,
        mesh_dims: str | Sequence[str] | None = None,
        start_method: str | None = None,
        timeout: float | None = None,
        threads: int | None = None,
    ) -> None:
        if operator.index(workers) < 0:
            raise ValueError(f"workers must be 0 or more, not {workers}.")
        for name, count in (("workers", workers), ("threads", threads or 0)):
            if operator.index(count) > _MOST_WORKERS:
                raise ValueError(
                    f"{name} must be at most {_MOST_WORKERS:,}, not {count:,}. More than one for each CPU "
                    "seldom helps."
                )
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads must be 1 or more, or None, not {threads}.")
        for name, count in (("workers", workers), ("threads", threads or 0)):
            if count > 1024:  # Far more than a rank has cores.
                raise ValueError(f"{name} must be at most 1,024, not {count:,}. Use one for each CPU core.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout}.")
        methods = multiprocessing.get_all_start_methods()
        if start_method not in (None, *methods):
            raise ValueError(f"start_method must be one of {methods}, not {start_method!r}.")
        super().__init__(workers, start_method)
        self._options = ExecutionOptions(workers, threads, start_method, timeout)
        self._sharding = Sharding.of(rank, world_size, group, mesh, mesh_dims)

    def initialize(self, datapipe: IterDataPipe[Any]) -> Session:
        """Take over a graph. Its workers start with the first epoch."""
        self._session = Session(datapipe, self._options, self._sharding)
        return self._session

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> None:
        """Take DataLoader2's seed for third-party random stages, once: each epoch's derives from it."""
        if self._session is not None and self._session.seed is None:
            self._session.seed = seed_generator.generate_shared_seed()

    def finalize(self) -> None:
        """Stop the workers and threads. At the interpreter's end they have stopped already."""
        if self._session is not None and not self._is_finalizing():
            self._session.stop()
