"""The split and the options of a training run, as scvi-tools' own loader would have them."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import scvi
from scvi.model.base import BaseModelClass

from cellpipes import Cells

_TRAIN_SIZE = 0.9  # scvi-tools' default.
_FEWEST_IN_A_BATCH = 3  # Batch normalisation needs several cells.
_SPLITTER_OPTIONS = (
    "datamodule",
    "datasplitter_kwargs",
    "external_indexing",
    "load_sparse_tensor",
    "shuffle_set_split",
    "validation_size",
)


def check_options(validation: Cells | None, train_size: float | None, options: Mapping[str, object]) -> None:
    if refused := [name for name in _SPLITTER_OPTIONS if name in options]:
        raise TypeError(f"{refused[0]} is for scvi-tools' own loader. Use validation= or train_size=.")
    if validation is not None and train_size is not None:
        raise ValueError("Give validation or train_size, not both.")
    if train_size is not None and not 0 < train_size <= 1:
        raise ValueError(f"train_size must be above 0 and at most 1, not {train_size}.")


def split(cells: Cells, train_size: float | None) -> tuple[Cells, Cells | None]:
    """Return the cells to train on, and those to validate on if any are left."""
    count = math.ceil((train_size or _TRAIN_SIZE) * len(cells))
    if count >= len(cells):
        return cells, None
    training, validation = cells.split([count, len(cells) - count], seed=shared_seed())
    return training, validation


def fewest_in_a_batch(size: int) -> int:
    return min(_FEWEST_IN_A_BATCH, (size + 1) // 2)


def defaults_of(native: type[BaseModelClass]) -> dict[str, Any]:
    """Return the default of each argument of the class's `train`."""
    return {name: each.default for name, each in inspect.signature(native.train).parameters.items()}


def validation_options(has_validation: bool, defaults: Mapping[str, object]) -> dict[str, object]:
    """Return options that validate in every epoch, or that turn off what needs validation cells."""
    if has_validation:
        return {"check_val_every_n_epoch": 1}
    return {name: False for name in ("early_stopping", "reduce_lr_on_plateau") if name in defaults}


def shared_seed() -> int:
    """Return a seed that all ranks share."""
    return int(scvi.settings.seed or 0)
