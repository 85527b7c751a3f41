"""What runs pipes and passes: `Loader`, `ReadingService` and `parallel`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Self

import torch

from cellpipes._engine.engine import ExecutionOptions, Stats
from cellpipes._engine.ranks import Sharding
from cellpipes._hints import with_hints
from cellpipes._obs.choosing import positive
from cellpipes._parallel.block import block
from cellpipes._runtime.seeding import resolve_seed
from cellpipes._torch.callers import refuse_fixed_length
from cellpipes._torch.dataloader2 import LoaderBase, ServiceBase
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.session import LikeDataLoader, Session
from cellpipes._values.batch import BatchT

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Loader(LikeDataLoader, LoaderBase, Generic[BatchT]):
    """A torchdata `DataLoader2` with a length, epochs, ranks and exact resume.

    Its `len` is this rank's number of batches in a whole epoch, or else `steps`.

    Parameters
    ----------
    pipe
        Any `IterDataPipe`. The loader does not change it, nor copy its data.
    workers, steps, rank, world_size, group, mesh, mesh_dims, start_method, timeout, threads
        As `Batches.loader` describes them.

    Examples
    --------
    >>> import numpy as np, cellpipes
    >>> pipe = cellpipes.indexed(np.arange(5)).batch(2)
    >>> with cellpipes.Loader(pipe) as loader:
    ...     [batch.tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]
    """

    datapipe: Session

    @with_hints
    def __init__(
        self,
        pipe: IterDataPipe[Any],
        *,
        workers: int = 0,
        steps: int | None = None,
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
        super().__init__(
            service.initialize(pipe, None if steps is None else positive(steps, "steps")), service
        )
        self.datapipe.draw_seed()

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[BatchT]:
        """Start the next epoch. An earlier iterator of this loader ends."""
        return super().__iter__()

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch, or else `steps`."""
        if not self.datapipe.has_equal_epochs:
            refuse_fixed_length()
        return len(self.datapipe)

    def __repr__(self) -> str:
        workers = self.reading_service.num_workers
        return f"Loader(workers={workers}, epoch={self.epoch}) of {self.datapipe.pipe!r}"

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter()` runs, so `range(loader.epoch, epochs)` continues a loaded run.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(6)).batch(2).loader()
        >>> batches = list(loader)
        >>> loader.epoch
        1
        """
        return self.datapipe.epochs.upcoming

    @property
    def sampler(self) -> Any:
        """An object whose `set_epoch` is this loader's, for loops that were written for `DistributedSampler`.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(6)).batch(2).loader()
        >>> loader.sampler.set_epoch(3)
        >>> loader.epoch
        3
        """
        return self.datapipe.sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. A loaded position in that epoch is kept.

        The loader counts epochs by itself, so a loop need not call this to get a new order.

        Parameters
        ----------
        epoch
            The epoch's number, from 0.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(100)).shuffle(seed=0).batch(100).loader()
        >>> (first,) = loader
        >>> loader.set_epoch(0)
        >>> next(iter(loader)).tolist() == first.tolist()
        True
        """
        self.datapipe.epochs.set(epoch)

    def seed(self, seed: int | torch.Generator) -> None:
        """Seed third-party random stages, and ours where they were given no seed, from the next epoch.

        Parameters
        ----------
        seed
            An integer, or a `torch.Generator` of any device.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> first, second = (cellpipes.indexed(np.arange(100)).shuffle().batch().loader() for _ in range(2))
        >>> first.seed(7)
        >>> second.seed(7)
        >>> next(iter(first)).tolist() == next(iter(second)).tolist()
        True
        """
        self.datapipe.reseed(resolve_seed(seed))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as small, plain JSON that all ranks share.

        Examples
        --------
        >>> import json, numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(6)).batch(2).loader()
        >>> next(iter(loader)).tolist()
        [0, 1]
        >>> json.loads(json.dumps(loader.state_dict())) == loader.state_dict()
        True
        """
        return self.datapipe.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the batch after the state's, on any number of workers and ranks.

        Parameters
        ----------
        state_dict
            What `state_dict` returned, for a pipe that was built in the same way.

        Raises
        ------
        ValueError
            If the state comes from other barcodes, features, rows or options.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> pipe = cellpipes.indexed(np.arange(6)).batch(2)
        >>> loader, resumed = pipe.loader(), pipe.loader()
        >>> for batch in loader:
        ...     state = loader.state_dict()
        ...     break
        >>> resumed.load_state_dict(state)
        >>> [batch.tolist() for batch in resumed]
        [[2, 3], [4, 5]]
        """
        self.datapipe.load_state_dict(state_dict)

    def stats(self) -> Stats:
        """Return figures for the current or last epoch on this rank.

        The result has the attributes `cells`, `batches`, `seconds` and `cells_per_second`. `wait_seconds` and
        `wait_share` tell how long the training loop waited for batches. `stage_seconds` has each stage's
        time, summed over threads and workers. The stages of a fused pass share its time equally.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(6)).batch(2).loader()
        >>> batches = list(loader)
        >>> loader.stats().cells, loader.stats().batches
        (6, 3)
        """
        return self.datapipe.stats()

    def shutdown(self) -> None:
        """Stop the workers and threads for good. Leaving a `with` block or dropping the loader does this.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(6)).batch(2).loader()
        >>> batch = next(iter(loader))
        >>> loader.shutdown()
        >>> batch.tolist()  # A batch outlives its loader.
        [0, 1]
        """
        super().shutdown()


class ReadingService(ServiceBase):
    """A `MultiProcessingReadingService` that gives one order for any number of workers, and never hangs.

    `Loader` makes one for you. It also serves a stock `DataLoader2`, which torchdata has up to version 0.9.

    Parameters
    ----------
    workers, rank, world_size, group, mesh, mesh_dims, start_method, timeout, threads
        As `Batches.loader` describes them.

    Examples
    --------
    >>> import numpy as np, cellpipes
    >>> from torchdata.dataloader2 import DataLoader2
    >>> pipe = cellpipes.indexed(np.arange(4)).batch(2)
    >>> with DataLoader2(pipe, reading_service=cellpipes.ReadingService()) as loader:
    ...     [batch.tolist() for batch in loader]
    [[0, 1], [2, 3]]
    """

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
        options = ExecutionOptions(workers, threads, start_method, timeout)
        super().__init__(options, Sharding.of(rank, world_size, group, mesh, mesh_dims))


def parallel(over: object = None) -> AbstractContextManager[None]:
    """Divide passes and the building of cache folders among ranks or workers, inside a `with` block.

    That covers `qc`, `statistics`, `highly_variable`, `pca`, the median of `normalize`, and `cache` with a
    folder. Their results are equal to the bit to those of one process. Loaders are not affected.

    With ranks, all must enter the block and make the same calls, and all get the results. An error on one
    raises on all. Workers need the same version of cellpipes, and the files at the same paths.

    Parameters
    ----------
    over
        A `dask.distributed.Client`, a `concurrent.futures.Executor`, or a process group. By default all
        ranks of `torch.distributed`, or this process alone if that is not initialised.

    Examples
    --------
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> import cellpipes, cellpipes.simulate
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(300))
    >>> with ThreadPoolExecutor(2) as pool, cellpipes.parallel(pool):
    ...     qc = cells.qc("rna")
    >>> qc.equals(cells.qc("rna"))
    True
    """
    return block(over)
