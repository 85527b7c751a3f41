"""What we use of DataLoader2, for a torchdata that no longer has it."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe


def is_dispatcher(pipe: object) -> bool:
    return False


class ServiceBase:
    def __init__(self, workers: int, start_method: str | None) -> None:
        self.num_workers = workers

    def initialize(self, datapipe: IterDataPipe[Any]) -> IterDataPipe[Any]:
        raise NotImplementedError

    def finalize(self) -> None:
        raise NotImplementedError


class LoaderBase:
    _is_open = False

    def __init__(self, pipe: IterDataPipe[Any], service: ServiceBase) -> None:
        self.reading_service = service
        self.datapipe = service.initialize(pipe)
        self._is_open = True

    def __iter__(self) -> Iterator[Any]:
        if not self._is_open:
            raise RuntimeError("This loader has been shut down.")
        return self._keeping_alive(iter(self.datapipe))

    def _keeping_alive(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Hold the loader, which `for batch in pipe.loader()` would otherwise drop and so shut down."""
        yield from batches

    def __bool__(self) -> bool:
        return True

    def shutdown(self) -> None:
        if self._is_open:
            self._is_open = False
            self.reading_service.finalize()

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def __del__(self) -> None:
        self.shutdown()
