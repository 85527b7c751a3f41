"""What a model reads, and the pipe that gives it that from any cells."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from cellpipes import Batches, Cells
from cellpipes._errors import warn
from cellpipes.scvi._columns import codes_of, codes_or_unlabeled, digest, numbers_of

Missing = Literal["error", "zero"]
# A pipe that lacks only its device, which a Trainer chooses late. None leaves the batches where they are.
PipeFor: TypeAlias = Callable[[torch.device | None], Batches]

# scvi-tools' key for each modality, in a batch and in a model's registry. An only modality is "X".
TENSOR_KEYS = {"rna": "X", "atac": "atac", "protein": "proteins"}
POSITION = "_scvi_position"


def require_cells(cells: object) -> Cells:
    """Refuse anything but cells with matrices, in their own order."""
    if not isinstance(cells, Cells) or not cells.var:
        raise TypeError(f"Expected the Cells that cellpipes.open() gives, not {type(cells).__name__}.")
    if not len(cells):
        raise ValueError("There are no cells.")
    try:
        cells.subset(slice(0, 1))
    except ValueError:
        raise ValueError(
            "Pass cells without .shuffle() or .sample(). Training shuffles them, and train(order=...) "
            "chooses another order."
        ) from None
    return cells


@dataclass(frozen=True)
class Modality:
    """A model's features, and where they were found.

    `columns` holds their numbers in a matrix whose names have the digest `source`, since names may repeat.
    """

    key: str
    features: pd.Index
    source: str = ""
    columns: NDArray[np.int64] | None = None

    @classmethod
    def choose(cls, cells: Cells, role: str, key: str, features: Any) -> "Modality":
        if key not in cells.var:
            raise KeyError(f"{role}={key!r} is not a matrix of these cells. They have {list(cells.var)}.")
        names = cells.var[key].index
        if features is None:
            return cls(key, names)
        chosen = cells.batch().select(key, features).var[key].index
        if names.is_unique:
            return cls(key, chosen)
        given = np.asarray(features)
        is_positional = given.dtype.kind in "iu" or (given.dtype == bool and len(given) == len(names))
        if not is_positional or not names[given].equals(chosen):
            return cls(key, chosen)
        return cls(key, chosen, digest(names), np.arange(len(names))[given])

    def selection_in(self, names: pd.Index) -> Any:
        """Return what `select` needs to get the features from a matrix, or None if it has just these."""
        if names.astype(str).equals(self.features.astype(str)):
            return None
        return self.columns if self.columns is not None and digest(names) == self.source else self.features


@dataclass(frozen=True)
class ModelInputs:
    modalities: Mapping[str, Modality]
    batch_key: str | None
    labels_key: str | None
    categorical_keys: Sequence[str]
    continuous_keys: Sequence[str]
    categories: Mapping[str, pd.Index]
    # Whether the last label of `labels_key` means that a cell has none, as in SCANVI.
    has_unlabeled: bool = False
    # What becomes of features that cells lack, unless a call says otherwise.
    missing: Missing = "error"

    def columns(self, cells: Cells) -> dict[str, NDArray[Any]]:
        """Return the model's codes and numbers for these cells, matched by label."""
        columns: dict[str, NDArray[Any]] = {}
        for key, labels in self.categories.items():
            encode = codes_or_unlabeled if self.has_unlabeled and key == self.labels_key else codes_of
            columns[key] = encode(cells, key, labels)
        return columns | {key: numbers_of(cells, key) for key in self.continuous_keys}

    def encode(self, cells: Cells) -> Cells:
        """Return the cells with `columns` assigned, for `pipe`."""
        return cells.assign(**{encoded_key(key): values for key, values in self.columns(cells).items()})

    def keys_in(self, cells: Cells, may_lack: Collection[str]) -> dict[str, str]:
        """Return the matrix of `cells` for each modality that they have."""
        if len(self.modalities) == len(cells.var) == 1:
            return dict(zip(self.modalities, cells.var, strict=True))
        keys = {role: found.key for role, found in self.modalities.items() if found.key in cells.var}
        if absent := [found.key for role, found in self.modalities.items() if role not in keys]:
            problem = (
                f"The model reads the matrices {absent}, but these cells have {list(cells.var)}. "
                f"To name one, use cellpipes.open(..., matrices={{{absent[0]!r}: element}})."
            )
            if not keys or self.modalities.keys() - {*keys, *may_lack}:
                raise KeyError(problem)
            warn(f"{problem} They are taken as not measured.")
        return keys

    def select(
        self, pipe: Batches, keys: Mapping[str, str], missing: Missing | None = None
    ) -> tuple[Batches, dict[str, str]]:
        """Return a pipe with the model's features, and each modality's key in it."""
        selected = dict(keys)
        for role, key in keys.items():
            if (features := self.modalities[role].selection_in(pipe.var[key].index)) is not None:
                selected[role] = f"_scvi_{role}"
                pipe = pipe.select(key, features, missing=missing or self.missing, out=selected[role])
        return pipe, selected

    def pipe(self, batches: Batches, keys: Mapping[str, str], missing: Missing | None = None) -> PipeFor:
        """Turn batches of encoded cells into those that scvi-tools' modules take."""
        batches, selected = self.select(batches, keys, missing)
        return functools.partial(self._finish, batches.densify(*dict.fromkeys(selected.values())), selected)

    def _finish(self, dense: Batches, keys: Mapping[str, str], device: torch.device | None) -> Batches:
        # With `to` before `map`, sparse rows go to a GPU and are selected and densified there.
        placed = dense.pin() if device is None else dense.to(device)
        return placed.map(functools.partial(self._tensors, keys))

    def _tensors(self, keys: Mapping[str, str], batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        def stack(names: Sequence[str]) -> torch.Tensor:
            return torch.stack([batch[encoded_key(name)] for name in names], dim=1)

        zeros = torch.zeros_like(batch["index"])[:, None]
        tensors = {
            "batch": zeros if self.batch_key is None else stack([self.batch_key]),
            "labels": zeros if self.labels_key is None else stack([self.labels_key]),
            "ind_x": batch.get(POSITION, batch["index"])[:, None],
        }
        if self.categorical_keys:
            tensors["extra_categorical_covs"] = stack(self.categorical_keys)
        if self.continuous_keys:
            tensors["extra_continuous_covs"] = stack(self.continuous_keys)
        for role, modality in self.modalities.items():
            shape = (len(zeros), len(modality.features))
            tensors["X" if len(self.modalities) == 1 else TENSOR_KEYS[role]] = (
                batch[keys[role]] if role in keys else zeros.new_zeros(shape, dtype=torch.float32)
            )
        return tensors


def encoded_key(column: str) -> str:
    return f"_scvi_obs_{column}"
