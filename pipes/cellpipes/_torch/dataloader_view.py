"""A `Loader` in the terms of torch's `DataLoader`, for trainers that look inside one.

`accelerate.skip_first_batches` builds a new `DataLoader` from another's batch sampler, `dataset` and
`collate_fn`. Here the first gives finished batches and the others pass them on, so the new loader has the
order, ranks and workers of ours. Hugging Face's `Trainer` sets the epoch on that sampler.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, SequentialSampler

from cellpipes._engine.checkpoint import as_epoch
from cellpipes._torch.session import Session

T = TypeVar("T")


def unchanged(batch: T) -> T:
    return batch


class FinishedBatches:
    """Stands where trainers look for a dataset."""

    __getitems__ = staticmethod(unchanged)


class LoaderSampler(BatchSampler):
    """Stands where trainers look for a DistributedSampler or a batch sampler."""

    def __init__(self, loader: Any, session: Session) -> None:
        self._loader, self._session = loader, session

    def set_epoch(self, epoch: int) -> None:
        self._session.epochs.set(as_epoch(epoch))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        session = self._session
        if session.is_shuffled and (session.has_drawn_seed or not session.epochs.is_start_chosen):
            raise ValueError(
                "Skipping batches resumes a run only from the start of that run's epoch and with its seed, "
                "or else cells are repeated and lost. Pass seed= to shuffle or sample, and call "
                "loader.set_epoch(epoch) first. Or use loader.state_dict() and load_state_dict(), and skip "
                "nothing."
            )
        yield from self._loader


class SequentialLoaderSampler(LoaderSampler, SequentialSampler):
    """By this class, Lightning knows that every epoch has the same order."""
