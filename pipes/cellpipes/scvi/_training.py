"""Training, with the split and the options that scvi-tools' own loader would have."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import scvi

from cellpipes import Cells, lightning
from cellpipes.scvi import _internals
from cellpipes.scvi._base import Model, shared_seed
from cellpipes.scvi._columns import absent_labels, find_untrained
from cellpipes.scvi._inputs import ModelInputs, PipeFor

FEWEST_IN_A_BATCH = 3  # Batch normalisation needs several cells.
_TRAIN_SIZE = 0.9  # scvi-tools' default.
_SPLITTER_OPTIONS = (
    "datamodule",
    "datasplitter_kwargs",
    "external_indexing",
    "load_sparse_tensor",
    "shuffle_set_split",
    "validation_size",
)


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
        fewest = min(FEWEST_IN_A_BATCH, (self.batch_size + 1) // 2)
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


class TrainingMixin(Model):
    def train(
        self,
        max_epochs: int | None = None,
        *,
        validation: Cells | None = None,
        train_size: float | None = None,
        order: Callable[[Cells], Cells] = Cells.shuffle,
        workers: int = 0,
        **options: Any,
    ) -> None:
        """Train with scvi-tools' own training plan, on batches from cellpipes.

        Parameters
        ----------
        max_epochs
            By default what scvi-tools would choose for this many cells.
        validation
            Cells to validate on. The model's own are then all used for training.
        train_size
            Otherwise, the share of the model's cells to train on, by default 0.9. The rest validate.
        order
            Gives the training cells their order, as `lambda cells: cells.sample(balance="donor")` does.
        workers
            As for `Loader`.
        **options
            Passed to the scvi-tools model's `train`: `batch_size`, `early_stopping`, `plan_kwargs` and so on.
        """
        _check_options(validation, train_size, options)
        cells = self._resolve(None)
        untrained = {
            key: absent_labels(cells, key, labels) for key, labels in self._notes.get("untrained", {}).items()
        }
        training = self._encode_for_training(cells)
        if validation is None:
            training, validation = self._split(training, train_size)
        else:
            validation = self._resolve(validation)
            if problem := find_untrained(validation, untrained):
                raise ValueError(
                    f"{problem} The validation metrics, and early stopping, would rest on untrained weights. "
                    "Split with stratify= in place of by=, or leave those cells out of validation."
                )
            validation = self._encode_for_training(validation)
        defaults = {name: p.default for name, p in inspect.signature(self._native.train).parameters.items()}
        size = options.get("batch_size", defaults["batch_size"]) or scvi.settings.batch_size
        data = self._data_module(
            Part(training, self._inputs, self._keys_in(training), size, order),
            None if validation is None else Part(validation, self._inputs, self._keys_in(validation), size),
            workers,
            options,
        )
        options = _validation_options(validation is not None, defaults) | options
        if "frozen" in self._notes:
            options = _without_weight_decay(options, defaults)
        if max_epochs is None:
            max_epochs = defaults["max_epochs"] or self._default_epochs(len(cells))
        with _internals.training_on(self.scvi_model, data):
            self.scvi_model.train(max_epochs=max_epochs, **self._training_options(len(cells), options))
        self._notes["untrained"] = untrained

    def _encode_for_training(self, cells: Cells) -> Cells:
        self._check_presence(cells, self._keys_in(cells))
        return self._inputs.encode(cells)

    def _split(
        self, cells: Cells, train_size: float | None, stratify: str | None = None
    ) -> tuple[Cells, Cells | None]:
        """Return the cells to train on, and those to validate on if any are left."""
        count = math.ceil((train_size or _TRAIN_SIZE) * len(cells))
        if count >= len(cells):
            return cells, None
        training, validation = cells.split([count, len(cells) - count], stratify=stratify, seed=shared_seed())
        return training, validation

    def _data_module(
        self, training: Part, validation: Part | None, workers: int, options: Mapping[str, Any]
    ) -> DataModule:
        return DataModule(training, validation, workers)

    def _default_epochs(self, n_cells: int) -> int:
        return _internals.default_epochs(n_cells)

    def _training_options(self, n_cells: int, options: dict[str, Any]) -> dict[str, Any]:
        return options


def _check_options(validation: Cells | None, train_size: float | None, options: Mapping[str, object]) -> None:
    if refused := [name for name in _SPLITTER_OPTIONS if name in options]:
        raise TypeError(f"{refused[0]} is for scvi-tools' own loader. Use validation= or train_size=.")
    if validation is not None and train_size is not None:
        raise ValueError("Give validation or train_size, not both.")
    if train_size is not None and not 0 < train_size <= 1:
        raise ValueError(f"train_size must be above 0 and at most 1, not {train_size}.")


def _validation_options(has_validation: bool, defaults: Mapping[str, object]) -> dict[str, object]:
    """Return options that validate in every epoch, or that turn off what needs validation cells."""
    if has_validation:
        return {"check_val_every_n_epoch": 1}
    return {name: False for name in ("early_stopping", "reduce_lr_on_plateau") if name in defaults}


def _without_weight_decay(options: dict[str, Any], defaults: Mapping[str, object]) -> dict[str, Any]:
    """Turn decay off by default: scArches freezes by zeroing gradients, which does not stop it."""
    if "weight_decay" in defaults:
        return {"weight_decay": 0.0} | options
    if options.get("plan_config") is not None:
        return options
    return options | {"plan_kwargs": {"weight_decay": 0.0} | (options.get("plan_kwargs") or {})}
