"""Every import of torchdata, and every use of its private parts."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch.utils.data.datapipes.iter as torch_datapipes
from torch.utils.data import IterDataPipe

from cellpipes._runtime.pickling import copy_sharing_data
from cellpipes._runtime.seeding import cpu_by_default

if not hasattr(torch_datapipes, "RoutedDecoder"):
    # torchdata imports this name, which newer torch has dropped, and never uses it.
    vars(torch_datapipes)["RoutedDecoder"] = type("RoutedDecoder", (IterDataPipe,), {})

with warnings.catch_warnings(), cpu_by_default():
    warnings.simplefilter("ignore")  # The banner about DataLoader2's removal, which our version range avoids.
    import torchdata.datapipes.iter  # Registers `.header`, `.cycle` and the other functional forms.
    from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService, dataloader2
    from torchdata.dataloader2.random import SeedGenerator

# DataLoader2 keeps two pickled copies of a graph, which must not copy our data or need dill for lambdas.
dataloader2.clone = functools.partial(copy_sharing_data, dataloader2.clone)


def is_dispatcher(pipe: object) -> bool:
    """Return whether `pipe` marks its source as one that must not be replicated."""
    return isinstance(pipe, torchdata.datapipes.iter.ShardingRoundRobinDispatcher)


class ServiceBase(MultiProcessingReadingService):  # type: ignore[misc]
    """The stock service, for subclasses that work only on demand and so have nothing to pause."""

    def __init__(self, workers: int, start_method: str | None) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It advises another class for no workers.
            super().__init__(workers, start_method)

    def finalize_iteration(self) -> None:
        pass

    def _pause(self, pause_fn: Any = None) -> None:
        pass

    def _resume(self, resume_fn: Any = None) -> None:
        pass

    def _limit(self, num_batches: int | None, limit_fn: Any = None) -> None:
        pass


class LoaderBase(DataLoader2):  # type: ignore[misc]
    """DataLoader2, less its two pickled copies of the graph and its draws from the global generators."""

    def __init__(self, pipe: IterDataPipe[Any], service: ServiceBase) -> None:
        # An unseeded SeedGenerator forks the RNG state, which starts CUDA on every GPU before workers fork.
        dataloader2.SeedGenerator = functools.partial(SeedGenerator, 0)
        try:
            super().__init__(None, reading_service=service)
        finally:
            dataloader2.SeedGenerator = SeedGenerator
        self._seed = 0
        self.reading_service = service
        self.datapipe = service.initialize(pipe)
        self._adapted = True

    def __iter__(self) -> Iterator[Any]:
        self._reset_iter = True
        self._is_paused = False
        iterator: Iterator[Any] = super().__iter__()
        self._reset_iter = True  # Or `shutdown` would leave an unstarted iterator calling `next(None)`.
        return iterator

    def __bool__(self) -> bool:
        return True  # The stock iterator tests its loader, which would otherwise call `len`.

    def shutdown(self) -> None:
        session = vars(self).get("datapipe")
        # The stock iterator also calls this when a batch fails, after which the loader must stay usable.
        if session is not None and session.has_failed:
            session.has_failed = False
        else:
            super().shutdown()
