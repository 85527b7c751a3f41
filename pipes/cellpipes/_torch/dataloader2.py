"""The base classes of `Loader` and `ReadingService`, and the only module that imports torchdata.

torchdata 0.10 removed DataLoader2. Beside such a version, the two classes stand alone.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from cellpipes._engine.engine import ExecutionOptions
from cellpipes._engine.ranks import Sharding
from cellpipes._runtime.pickling import copy_sharing_data
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.session import Session

# `find_spec("torchdata.dataloader2")` would import torchdata, with its warnings.
_TORCHDATA = find_spec("torchdata")
HAS_DATALOADER2 = bool(
    _TORCHDATA and PathFinder.find_spec("dataloader2", _TORCHDATA.submodule_search_locations)
)

if HAS_DATALOADER2 and not TYPE_CHECKING:
    with warnings.catch_warnings(), cpu_by_default():
        warnings.simplefilter("ignore")  # The banner about DataLoader2's removal.
        import torchdata.datapipes.iter  # noqa: F401  # Registers `.header`, `.cycle` and the other methods.
        from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService, dataloader2
        from torchdata.dataloader2.random import SeedGenerator

    # DataLoader2 keeps two pickled copies of a graph, which must not copy our data or need dill for lambdas.
    dataloader2.clone = functools.partial(copy_sharing_data, dataloader2.clone)

    class LoaderBase(DataLoader2):
        """DataLoader2, less its two pickled copies of the graph and its draws from the global generators."""

        def __init__(self, session: Session, service: "ServiceBase") -> None:
            # An unseeded SeedGenerator forks the RNG state, which would start CUDA before workers fork.
            dataloader2.SeedGenerator = functools.partial(SeedGenerator, 0)
            try:
                super().__init__(None)
            finally:
                dataloader2.SeedGenerator = SeedGenerator
            self.datapipe, self.reading_service = session, service
            self._seed, self._adapted = 0, True

        def __iter__(self) -> Iterator[Any]:
            self._reset_iter, self._is_paused = True, False
            iterator = super().__iter__()
            self._reset_iter = True  # Or `shutdown` would leave an unstarted iterator calling `next(None)`.
            return iterator

        def shutdown(self) -> None:
            session = vars(self).get("datapipe")
            # The stock iterator also calls this when a batch fails, after which the loader must stay usable.
            if session is not None and session.has_failed:
                session.has_failed = False
            else:
                super().shutdown()

else:
    MultiProcessingReadingService = object

    class LoaderBase:
        _is_open = False

        def __init__(self, session: Session, service: "ServiceBase") -> None:
            self.datapipe, self.reading_service, self._is_open = session, service, True

        def __iter__(self) -> Iterator[Any]:
            if not self._is_open:
                raise RuntimeError("This loader has been shut down.")
            # The function holds the loader, which `for batch in pipe.loader()` would drop and so shut down.
            return map(lambda batch, loader=self: batch, self.datapipe)  # type: ignore[misc]

        def shutdown(self) -> None:
            if self._is_open:
                self._is_open = False
                self.reading_service.finalize()

        def __exit__(self, *error: object) -> None:
            self.shutdown()

        __del__ = __exit__


class ServiceBase(MultiProcessingReadingService):
    """Puts a `Session` behind every method of the stock service."""

    # On the class, since a module's globals are gone by the time that this is true.
    _is_finalizing = staticmethod(sys.is_finalizing)
    _session: Session | None = None

    def __init__(self, options: ExecutionOptions, sharding: Sharding) -> None:
        self.num_workers, self._options, self._sharding = options.workers, options, sharding

    def initialize(self, datapipe: IterDataPipe[Any], steps: int | None = None) -> Session:
        """Take over a graph. Its workers start with the first epoch."""
        self._session = Session(datapipe, self._options, self._sharding, steps)
        return self._session

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> None:
        """Take DataLoader2's seed for third-party random stages, once: each epoch's derives from it."""
        if self._session is not None and self._session.seed is None:
            self._session.seed = seed_generator.generate_shared_seed()

    def finalize_iteration(self, *unused: Any) -> None:
        """Do nothing. A session works only on demand, so it has nothing to end, pause or limit."""

    _pause = _resume = _limit = finalize_iteration

    def finalize(self) -> None:
        """Stop the workers and threads. At the interpreter's end they have stopped already."""
        if self._session is not None and not self._is_finalizing():
            self._session.stop()
