"""The loader.

The reading service.
"""

import multiprocessing
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import IterDataPipe

from cellpipes._api.hints import with_hints
from cellpipes._engine.engine import ExecutionOptions, Stats
from cellpipes._engine.epochs import as_epoch
from cellpipes._engine.ranks import Sharding
from cellpipes._runtime.seeding import resolve_seed
from cellpipes._torch import session
from cellpipes._torch.session import Session
from cellpipes._torch.torchdata import LoaderBase, ServiceBase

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


if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Loader(LoaderBase):
    """A torchdata `DataLoader2` with a length, epochs, ranks and exact resume.

    Parameters
    ----------
    pipe
        Any `IterDataPipe`. The loader does not change it, nor copy its data.
    workers
        Processes that read and map. With 0, our stages run on threads, which is the fastest unless a
        `map` or a dataset is heavy Python.
    rank, world_size
        By default those of `torch.distributed` when iteration starts. Giving them turns collectives off.
    group
        The data-parallel process group, where ranks in other groups are to get the same batches.
    mesh, mesh_dims
        Or a device mesh, and the names of its data-parallel dimensions if it has several.
    start_method
        `"fork"`, `"spawn"` or `"forkserver"`; by default that of `multiprocessing`.
    timeout
        Seconds that a worker may spend on one job before it is stopped and `TimeoutError` is raised.
    threads
        Threads in the training process; by default this rank's share of the CPUs, up to 16.
    """

    datapipe: Session
    # With `sampler`, what trainers read from a torch DataLoader.
    dataset = session.FinishedBatches()
    collate_fn = staticmethod(session.unchanged)
    batch_sampler = prefetch_factor = None

    @with_hints
    def __init__(
        self,
        pipe: IterDataPipe[Any],
        *,
        workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: "ProcessGroup | None" = None,
        mesh: "DeviceMesh | None" = None,
        mesh_dims: str | Sequence[str] | None = None,
        start_method: str | None = None,
        timeout: float | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(pipe, IterDataPipe):
            raise TypeError(
                f"Loader takes an IterDataPipe, not {type(pipe).__name__}. Call .batch(size) on cells, "
                "and wrap a dataset in cellpipes.itemwise() or cellpipes.indexed() first."
            )
        service = ReadingService(
            workers,
            rank=rank,
            world_size=world_size,
            group=group,
            mesh=mesh,
            mesh_dims=mesh_dims,
            start_method=start_method,
            timeout=timeout,
            threads=threads,
        )
        super().__init__(pipe, service)
        self._pipe = pipe
        self.datapipe.seed = resolve_seed(None) if self.datapipe.needs_seed else 0

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch. An earlier iterator of this loader ends."""
        return super().__iter__()

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch."""
        return len(self.datapipe)

    def __repr__(self) -> str:
        return f"Loader(workers={self.reading_service.num_workers}, epoch={self.epoch}) of {self._pipe!r}"

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter()` runs, so `range(loader.epoch, epochs)` continues a loaded run."""
        return self.datapipe.epochs.upcoming

    @property
    def sampler(self) -> session.LoaderSampler:
        """An object whose `set_epoch` is this loader's."""
        kind = session.LoaderSampler if self.datapipe.is_shuffled else session.SequentialLoaderSampler
        return kind(self, self.datapipe)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. A loaded position in that epoch is kept."""
        self.datapipe.epochs.set(as_epoch(epoch))

    def seed(self, seed: int | torch.Generator) -> None:
        """Seed third-party random stages, and ours where they were given no seed, from the next epoch."""
        self.datapipe.reseed(resolve_seed(seed))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as small, plain JSON that all ranks share."""
        return self.datapipe.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the batch after the state's, on any number of workers and ranks.

        Raises
        ------
        ValueError
            If the state comes from other barcodes, features, rows or options.
        """
        self.datapipe.load_state_dict(state_dict)

    def stats(self) -> Stats:
        """Return the latest epoch's cells per second, time per stage and share of time spent waiting."""
        return self.datapipe.recorder.stats()

    def shutdown(self) -> None:
        """Stop the workers and threads for good. Leaving a `with` block or dropping the loader does this."""
        super().shutdown()
