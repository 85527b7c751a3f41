"""The Lightning data modules that take the place of scvi-tools' own in training."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from cellpipes import Cells, Loader, lightning
from cellpipes.scvi import _internals
from cellpipes.scvi._building import first_of_each, shared_seed
from cellpipes.scvi._inputs import ModelInputs, PipeFor, column_of, encoded_key

_Tensors = dict[str, torch.Tensor]

_FEWEST_IN_A_BATCH = 3  # Batch normalisation needs several cells.
# Starting a pass over the labelled cells takes milliseconds, which is noticeable if it has few batches.
_MOST_BATCHES_TO_KEEP = 8


@dataclass(frozen=True)
class Part:
    """The encoded cells to train on, which have an `order`, or those to validate on."""

    cells: Cells
    inputs: ModelInputs
    keys: Mapping[str, str]
    batch_size: int
    order: Callable[[Cells], Cells] | None = None

    def pipe(self) -> PipeFor:
        if self.order is None:
            return self.inputs.pipe(self.cells.batch(self.batch_size), self.keys)
        fewest = min(_FEWEST_IN_A_BATCH, (self.batch_size + 1) // 2)
        return self.inputs.pipe(self.order(self.cells).batch(self.batch_size, min_size=fewest), self.keys)


class DataModule(lightning.DataModule):
    """Makes batches on the Trainer's device. Lightning's checkpoints hold the position under this name."""

    def __init__(self, training: Part, validation: Part | None, workers: int) -> None:
        self._train_on = training.pipe()
        self._validate_on = None if validation is None else validation.pipe()
        super().__init__(self._train_on(None), self._validate_on and self._validate_on(None), workers=workers)
        # scvi-tools scales some losses by these.
        self.n_train, self.n_val = len(training.cells), 0 if validation is None else len(validation.cells)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        device = self.trainer.strategy.root_device
        self.train, self.val = self._train_on(device), self._validate_on and self._validate_on(device)


class SemisupervisedDataModule(DataModule):
    """Gives scvi-tools' pairs of a batch of any cells and a batch of labelled ones."""

    def __init__(self, training: Part, validation: Part | None, workers: int, per_label: int | None) -> None:
        if per_label is not None and per_label < 1:
            raise ValueError(f"n_samples_per_label must be 1 or more, not {per_label}.")
        super().__init__(training, validation, workers)
        # Those for training, and then any for validation.
        self._labelled = [_LabelledBatches(part, per_label) for part in (training, validation) if part]

    def on_before_batch_transfer(self, batch: _Tensors, dataloader_idx: int) -> Any:
        assert self.trainer is not None
        trainer = self.trainer
        labelled, epoch = self._labelled[0], trainer.current_epoch
        if not trainer.training:
            labelled, epoch = self._labelled[-1], 0  # Every epoch validates on the same cells.
        if not len(labelled.positions):
            return batch
        tensors = labelled.batch_at(epoch, _internals.step_in_epoch(trainer), trainer)
        return batch, trainer.precision_plugin.convert_input(tensors)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        for labelled in self._labelled:
            labelled.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")


class _LabelledBatches:
    """A part's labelled cells, which start again whenever they run out. An epoch and a step fix the batch."""

    def __init__(self, part: Part, per_label: int | None) -> None:
        key = part.inputs.classes_key
        assert key is not None
        codes = np.asarray(column_of(part.cells, encoded_key(key)), np.int64)
        self.positions = np.flatnonzero(codes != len(part.inputs.categories[key]) - 1)
        self._codes, self._per_label, self._seed = codes[self.positions], per_label, shared_seed()
        self._part = replace(part, order=part.order and self._shuffle)
        self._loader: Loader | None = None
        self._batches: Iterator[_Tensors] = iter(())
        self._expected: tuple[int, int] | None = None

    def batch_at(self, epoch: int, step: int, trainer: Trainer) -> _Tensors:
        if self._per_label is not None and self._expected is not None and epoch != self._expected[0]:
            self.close()
        if self._loader is None:
            self._loader = self._open(epoch, trainer)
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

    def _open(self, epoch: int, trainer: Trainer) -> Loader:
        positions = self.positions
        if self._per_label is not None:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(positions))
            positions = positions[np.sort(first_of_each(self._codes, order, self._per_label))]
        # Too few cells to give each rank a batch are repeated.
        fewest = _FEWEST_IN_A_BATCH * trainer.world_size
        cells = self._part.cells.subset(np.resize(positions, max(len(positions), fewest)))
        pipe = replace(self._part, cells=cells).pipe()(trainer.strategy.root_device)
        return Loader(pipe, rank=trainer.global_rank, world_size=trainer.world_size)
