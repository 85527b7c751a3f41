"""The batch of labelled cells that goes with each of SCANVI's batches, for its classification loss."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray

from cellpipes import Cells, Loader
from cellpipes.scvi import _internals
from cellpipes.scvi._base import shared_seed
from cellpipes.scvi._columns import column_of
from cellpipes.scvi._inputs import encoded_key
from cellpipes.scvi._training import FEWEST_IN_A_BATCH, DataModule, Part

_Tensors = dict[str, torch.Tensor]

# Starting a pass takes milliseconds, which tells where it has few batches. scvi-tools keeps them all.
_MOST_BATCHES_TO_KEEP = 8


def label_codes(cells: Cells, key: str) -> NDArray[np.int64]:
    """Return the codes of a column of encoded cells."""
    return np.asarray(column_of(cells, encoded_key(key)), np.int64)


class _LabelledBatches:
    """A part's labelled cells, which start again whenever they run out. An epoch and a step fix the batch."""

    def __init__(self, part: Part, labels_key: str, per_label: int | None) -> None:
        codes = label_codes(part.cells, labels_key)
        self.positions = np.flatnonzero(codes != len(part.inputs.categories[labels_key]) - 1)
        self._codes, self._per_label, self._seed = codes[self.positions], per_label, shared_seed()
        self._part = replace(part, order=part.order and self._shuffle)
        self._loader: Loader | None = None
        self._batches: Iterator[_Tensors] = iter(())
        self._expected: tuple[int, int] | None = None

    def batch_at(self, epoch: int, step: int, trainer: Trainer) -> _Tensors:
        if self._per_label is not None and self._expected is not None and epoch != self._expected[0]:
            self.close()
        if self._loader is None:
            self._loader = self._open(self._choose(epoch), trainer)
        place, is_kept = step % len(self._loader), len(self._loader) <= _MOST_BATCHES_TO_KEEP
        if (epoch, step) != self._expected or (place == 0 and not is_kept):
            self._loader.set_epoch(epoch)
            batches = itertools.cycle(self._loader) if is_kept else self._loader
            self._batches = itertools.islice(batches, place, None)
        self._expected = (epoch, step + 1)
        return next(self._batches)

    def close(self) -> None:
        if self._loader is not None:
            self._loader.shutdown()
        self._loader, self._batches, self._expected = None, iter(()), None

    def _shuffle(self, cells: Cells) -> Cells:
        return cells.shuffle(self._seed)

    def _choose(self, epoch: int) -> NDArray[np.int64]:
        if self._per_label is None:
            return self.positions
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self.positions))
        place_in_label = pd.Series(order).groupby(self._codes[order]).cumcount().to_numpy()
        return self.positions.take(np.sort(order[place_in_label < self._per_label]))

    def _open(self, positions: NDArray[np.int64], trainer: Trainer) -> Loader:
        # Too few cells to give each rank a batch are repeated.
        fewest = FEWEST_IN_A_BATCH * trainer.world_size
        cells = self._part.cells.subset(np.resize(positions, max(len(positions), fewest)))
        pipe = replace(self._part, cells=cells).pipe()(trainer.strategy.root_device)
        return Loader(pipe, rank=trainer.global_rank, world_size=trainer.world_size)


class SemisupervisedDataModule(DataModule):
    """Gives scvi-tools' pairs of a batch of any cells and a batch of labelled ones."""

    def __init__(
        self, training: Part, validation: Part | None, workers: int, labels_key: str, per_label: int | None
    ) -> None:
        super().__init__(training, validation, workers)
        self._for_training = _LabelledBatches(training, labels_key, per_label)
        self._for_validation = (
            None if validation is None else _LabelledBatches(validation, labels_key, per_label)
        )

    def on_before_batch_transfer(self, batch: _Tensors, dataloader_idx: int) -> Any:
        assert self.trainer is not None
        trainer = self.trainer
        # Every epoch validates on the same cells.
        labelled = self._for_training if trainer.training else self._for_validation
        epoch = trainer.current_epoch if trainer.training else 0
        if labelled is None or not len(labelled.positions):
            return batch
        tensors = labelled.batch_at(epoch, _internals.step_in_epoch(trainer), trainer)
        return batch, trainer.precision_plugin.convert_input(tensors)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._close_labelled()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._close_labelled()

    def _close_labelled(self) -> None:
        for labelled in filter(None, (self._for_training, self._for_validation)):
            labelled.close()
