"""A `Loader` as `Trainer` wants to see it, for training and for evaluation."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import find_batch_size
from torch.utils.data import BatchSampler

from cellpipes._api.loader import Loader
from cellpipes._torch import dataloader_view
from cellpipes._torch.nodes import feed_of
from cellpipes.transformers._inputs import ModelInputs


class ModelBatches:
    """A loader's batches as a model's keyword arguments."""

    dataset = dataloader_view.FinishedBatches()

    def __init__(self, loader: Loader, inputs: ModelInputs) -> None:
        self.loader, self._inputs = loader, inputs
        self.feed = feed_of(loader._pipe)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def n_cells(self) -> int | None:
        """The cells of an epoch, over all ranks."""
        plan = self.feed.plan
        return None if plan is None else plan.order.length(plan.count)


class TrainingBatches(ModelBatches):
    """To resume, `Trainer` builds a `DataLoader` around `sampler` and drops its first batches.

    The loader has already moved past them, so the sampler gives placeholders that cost no read.
    """

    collate_fn = staticmethod(dataloader_view.unchanged)
    batch_sampler = prefetch_factor = None

    def __init__(self, loader: Loader, inputs: ModelInputs, steps_done: int) -> None:
        super().__init__(loader, inputs)
        self.sampler = _Sampler(self, steps_done)
        self._steps = None if self.feed.plan is None else len(loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._steps is not None and self._steps != len(self.loader):
            raise ValueError(
                f"Trainer takes {self._steps} steps in every epoch, but epoch {self.loader.epoch} of this "
                f"pipe has {len(self.loader)}. With by=, use .shuffle() in place of .sample()."
            )
        return map(self._inputs, self.loader)


class _Sampler(BatchSampler):
    def __init__(self, batches: TrainingBatches, steps_done: int) -> None:
        self._batches, self._steps_done = batches, steps_done
        self.set_epoch = batches.set_epoch

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(itertools.repeat(None, self._steps_done), self._batches)


class EvaluationBatches(ModelBatches, DataLoaderStateMixin):  # type: ignore[misc]
    """Always the first epoch, so that masks and draws are the same in every evaluation."""

    def __init__(self, loader: Loader, inputs: ModelInputs, *, is_own: bool, is_prediction: bool) -> None:
        super().__init__(loader, inputs)
        # False if the user made the loader, and may use it again.
        self.is_own = is_own
        self.is_prediction = is_prediction
        self.gradient_state = GradientState()
        # The size of the latest batch, and the `index` of each so far that had one.
        self.batch_cells = 0
        self.indices: list[torch.Tensor] = []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(0)
        self.indices = []
        self.begin()  # `batch_eval_metrics` asks accelerate which batch is the last.
        try:
            for batch, following in itertools.pairwise(itertools.chain(self.loader, [None])):
                self.end_of_dataloader = following is None
                inputs = self._inputs(batch)
                index = batch.get("index") if isinstance(batch, Mapping) else None
                if self.is_prediction and isinstance(index, torch.Tensor):
                    self.indices.append(index.clone())
                self.batch_cells = find_batch_size(index if isinstance(index, torch.Tensor) else inputs)
                yield inputs
        finally:
            self.end()
