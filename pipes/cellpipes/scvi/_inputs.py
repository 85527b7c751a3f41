"""What a model reads, and the pipe that gives it that from any cells."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from cellpipes import Batches, Cells

Missing = Literal["error", "zero"]

# scvi-tools' key for each modality, in a batch and in a model's registry.
TENSOR_KEYS = {"rna": "X", "atac": "atac", "protein": "proteins"}
POSITION = "_scvi_position"


def digest(names: Iterable[Any]) -> str:
    return hashlib.sha256("\n".join(map(str, names)).encode()).hexdigest()


def require_cells(cells: Any) -> Cells:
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
        """Give what `select` needs to get the features from a matrix, or None if it has just these."""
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

    def columns(self, cells: Cells) -> dict[str, NDArray[Any]]:
        """Give the model's codes and numbers for these cells, matched by label."""
        columns = {key: _codes(cells, key, labels) for key, labels in self.categories.items()}
        return columns | {key: _numbers(cells, key) for key in self.continuous_keys}

    def keys_in(self, cells: Cells, may_lack: bool) -> dict[str, str]:
        """Give the matrix of `cells` for each modality that they have."""
        if len(self.modalities) == len(cells.var) == 1:
            return dict(zip(self.modalities, cells.var, strict=True))
        keys = {role: found.key for role, found in self.modalities.items() if found.key in cells.var}
        if absent := [found.key for role, found in self.modalities.items() if role not in keys]:
            problem = (
                f"The model reads the matrices {absent}, but these cells have {list(cells.var)}. "
                f"To name one, use cellpipes.open(..., matrices={{{absent[0]!r}: element}})."
            )
            if not (may_lack and keys):
                raise KeyError(problem)
            warnings.warn(f"{problem} They are taken as not measured.", stacklevel=4)
        return keys

    def select(
        self, pipe: Batches, keys: Mapping[str, str], missing: Missing
    ) -> tuple[Batches, dict[str, str]]:
        """Give a pipe with the model's features, and each modality's key in it."""
        selected = dict(keys)
        for role, key in keys.items():
            if (features := self.modalities[role].selection_in(pipe.var[key].index)) is not None:
                selected[role] = f"_scvi_{role}"
                pipe = pipe.select(key, features, missing=missing, out=selected[role])
        return pipe, selected

    def pipe(
        self,
        cells: Cells,
        cut: Callable[[Cells], Batches],
        keys: Mapping[str, str],
        missing: Missing = "error",
    ) -> Batches:
        """Give batches as scvi-tools' modules take them. `cut` orders and batches the cells."""
        columns = {_batch_key(key): values for key, values in self.columns(cells).items()}
        pipe, selected = self.select(cut(cells.assign(**columns)), keys, missing)
        pipe = pipe.densify(*dict.fromkeys(selected.values())).pin()
        return pipe.map(functools.partial(self._tensors, selected))

    def _tensors(self, keys: Mapping[str, str], batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        def stack(names: Sequence[str]) -> torch.Tensor:
            return torch.stack([batch[_batch_key(name)] for name in names], dim=1)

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
            tensors[TENSOR_KEYS[role]] = (
                batch[keys[role]] if role in keys else torch.zeros(len(zeros), len(modality.features))
            )
        return tensors


def categories_of(cells: Cells, key: str) -> pd.Index:
    """Give a column's labels, with those that only other parts of a split have where they are known."""
    column = _column(cells, key)
    labels = cells.categories.get(key)
    return pd.Index(np.asarray(column.astype("category").cat.categories if labels is None else labels))


def absent_labels(cells: Cells, key: str, labels: Iterable[Any]) -> list[Any]:
    """Return those of `labels` that none of the cells has."""
    found = set(_column(cells, key).unique())
    return [label for label in labels if label not in found]


def _batch_key(column: str) -> str:
    return f"_scvi_obs_{column}"


def _column(cells: Cells, key: str) -> pd.Series:
    if key in cells.obs:
        return cells.obs[key]
    raise KeyError(f"These cells have no obs column {key!r}. They have {list(cells.obs.columns)}.")


def _codes(cells: Cells, key: str, labels: pd.Index) -> NDArray[np.int64]:
    found = _column(cells, key).astype("category").cat.remove_unused_categories().cat
    if lacking := int((found.codes < 0).sum()):
        raise ValueError(f"{lacking} cells have no {key!r}. Fill it with .assign(), or .subset() the others.")
    codes = labels.get_indexer(found.categories)
    if (codes < 0).any():
        raise ValueError(
            f"The model does not know the {key!r} labels {found.categories[codes < 0][:10].tolist()}. "
            f"It knows {len(labels)}, such as {labels[:10].tolist()}. Map them to those with .assign()."
        )
    return np.asarray(codes[found.codes.to_numpy()], np.int64)


def _numbers(cells: Cells, key: str) -> NDArray[np.float32]:
    column = _column(cells, key)
    if not pd.api.types.is_numeric_dtype(column):
        raise TypeError(f"The continuous covariate {key!r} holds {column.dtype}, not numbers.")
    values = np.asarray(column.to_numpy(np.float32, na_value=np.nan))
    if lacking := int((~np.isfinite(values)).sum()):
        raise ValueError(
            f"{lacking} cells have no finite {key!r}. Fill it with .assign(), or .subset() the others."
        )
    return values
