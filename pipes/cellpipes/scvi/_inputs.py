"""What a model reads, and the pipe that gives it that from any cells, matched by name."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias, TypedDict

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from cellpipes import Batches, Cells
from cellpipes._errors import ConflictError, check_choice, warn

Missing = Literal["error", "zero"]
# By column, the labels that a model has weights for, but has had no cells of.
Untrained: TypeAlias = Mapping[str, Sequence[object]]
# A pipe that lacks only its device, which a Trainer chooses late. None leaves the batches where they are.
PipeFor: TypeAlias = Callable[[torch.device | None], Batches]

# scvi-tools' key for each modality, in a batch and in a model's registry. An only modality is "X".
_TENSOR_KEYS = {"rna": "X", "atac": "atac", "protein": "proteins"}
POSITION = "_scvi_position"


class Notes(TypedDict, total=False):
    """What scvi-tools' registry lacks. A model that scvi-tools made has none of it."""

    # Where each modality's features were found.
    modalities: dict[str, dict[str, Any]]
    missing: Missing
    untrained: dict[str, list[object]]
    # The digest of the cells that have a weight each.
    barcodes: str
    # The options of `load_query_data` that froze a query's model.
    frozen: dict[str, Any]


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
    def choose(cls, cells: Cells, role: str, key: str | None, features: Any) -> Self:
        """Find the features in the matrix `key`. By default that is the only matrix, or else `role`."""
        if key is None:
            key = next(iter(cells.var)) if len(cells.var) == 1 else role
        if key not in cells.var:
            raise KeyError(f"{role}={key!r} is not a matrix of these cells. They have {list(cells.var)}.")
        names = cells.var[key].index
        if features is None:
            return cls(key, names)
        chosen = cells.batch().select(key, features).var[key].index
        if names.is_unique:
            return cls(key, chosen)
        given = np.asarray(features)
        is_positional = given.dtype.kind in "iu" or (given.dtype == bool and given.shape == names.shape)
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
    """The matrices and obs columns that a model reads, with the labels of each categorical column."""

    modalities: Mapping[str, Modality]
    batch_key: str | None
    labels_key: str | None
    categorical_keys: Sequence[str]
    continuous_keys: Sequence[str]
    categories: Mapping[str, pd.Index]
    # SCANVI's `labels_key`, whose last label means that a cell has none.
    classes_key: str | None = None
    # What becomes of features that cells lack, unless a call says otherwise.
    missing: Missing = "error"

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, "error", "zero")

    def with_missing(self, missing: Missing | None) -> Self:
        return self if missing is None else replace(self, missing=missing)

    @classmethod
    def of_registry(cls, registry: Mapping[str, Any], notes: Notes) -> Self:
        """Read a model's inputs from its registry and our notes."""
        arguments = registry["setup_args"]
        states = {name: field["state_registry"] for name, field in registry["field_registries"].items()}
        modalities = {}
        for role, name in ({"atac": "X"} if registry["model_name"] == "PEAKVI" else _TENSOR_KEYS).items():
            if name in states:
                key = (arguments.get("modalities") or {}).get(f"{role}_layer", role)
                found = notes.get("modalities", {}).get(role, {"key": key})
                modalities[role] = Modality(features=pd.Index(states[name]["column_names"]), **found)
        categories = dict(states["extra_categorical_covs"].get("mappings", {}))
        for name in ("batch", "labels"):
            if arguments.get(f"{name}_key") is not None:
                categories[arguments[f"{name}_key"]] = states[name]["categorical_mapping"]
        return cls(
            modalities,
            arguments["batch_key"],
            arguments.get("labels_key"),
            list(arguments["categorical_covariate_keys"] or ()),
            list(arguments["continuous_covariate_keys"] or ()),
            {key: pd.Index(labels) for key, labels in categories.items()},
            classes_key=arguments["labels_key"] if "unlabeled_category" in arguments else None,
            missing=notes.get("missing", "error"),
        )

    def with_classes(self, cells: Cells, key: str, unlabeled: str | float) -> Self:
        """Return the inputs with `key` as a classifier's labels, in the order that scvi-tools gives them."""
        covariates = [self.batch_key, *self.categorical_keys]
        if key in (*covariates, *self.continuous_keys):
            raise ValueError(f"The column {key!r} cannot be both the labels and a batch or covariate.")
        labels = _with_more_labels(key, labels_in(cells, key), pd.Index([unlabeled])).tolist()
        if len(labels) < 3:
            raise ValueError(
                f"SCANVI needs cells of two labels besides {unlabeled!r}, but {key!r} has {labels}."
            )
        place = labels.index(unlabeled)
        labels[place], labels[-1] = labels[-1], labels[place]
        categories = {name: each for name, each in self.categories.items() if name in covariates}
        return replace(self, labels_key=key, categories=categories | {key: pd.Index(labels)}, classes_key=key)

    def for_query(self, cells: Cells, missing: Missing) -> Self:
        """Return the inputs with a query's new labels too. A classifier takes no new classes."""
        categories = {
            key: labels if key == self.classes_key else _with_more_labels(key, labels, labels_in(cells, key))
            for key, labels in self.categories.items()
        }
        return replace(self, categories=categories, missing=missing)

    def columns(self, cells: Cells) -> dict[str, NDArray[Any]]:
        """Return the model's codes and numbers for these cells, matched by label."""
        codes = {
            key: (_classes_of if key == self.classes_key else _codes_of)(cells, key, labels)
            for key, labels in self.categories.items()
        }
        return {**codes, **{key: _numbers_of(cells, key) for key in self.continuous_keys}}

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

    def check_measured(self, cells: Cells, keys: Mapping[str, str], missing: Missing) -> None:
        """Treat features that a cell's file did not measure as those that the whole matrix lacks."""
        for role, key in keys.items():
            masks, mask_of = self.measured_in(cells, role, key)
            if masks.all():
                continue
            lacks, n_cells = ~masks.all(axis=0), np.isin(mask_of, np.flatnonzero(~masks.all(axis=1))).sum()
            problem = (
                f"The files of {n_cells} cells did not measure {lacks.sum()} of the model's "
                f"{len(self.modalities[role].features)} features of {key!r}."
            )
            if missing == "error":
                recount = " count the peaks with fragments=True," * (role == "atac")
                raise ValueError(
                    f"{problem} scvi-tools would take their zeros for measured ones, by which samples can be "
                    f'told apart. Open the files with join="inner",{recount} or build the model on the '
                    'features that all cells measured. To accept the zeros, give the model missing="zero".'
                )
            warn(f"{problem} They are filled with zeros.")

    def measured_in(self, cells: Cells, role: str, key: str) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Return masks of the model's features that `key` has, and the mask of each cell that has `key`."""
        matrix = cells._selection.schema.matrices[key]
        measured, names = matrix.measured(), matrix.var().index
        rows = cells.measured_row[key][cells.present[key]]
        mask_of, used = pd.factorize(measured.pattern_of[rows])
        chosen = self.modalities[role].selection_in(names)
        columns = names.isin(chosen) if isinstance(chosen, pd.Index) else chosen
        return measured.patterns[used][:, slice(None) if columns is None else columns], mask_of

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
            tensors["X" if len(self.modalities) == 1 else _TENSOR_KEYS[role]] = (
                batch[keys[role]] if role in keys else zeros.new_zeros(shape, dtype=torch.float32)
            )
        return tensors


def encoded_key(column: str) -> str:
    return f"_scvi_obs_{column}"


def require_cells(cells: object) -> Cells:
    """Refuse anything but cells with matrices, in their own order."""
    if not isinstance(cells, Cells) or not cells.var:
        raise TypeError(f"Expected the Cells that cellpipes.open() gives, not {type(cells).__name__}.")
    if not len(cells):
        raise ValueError("There are no cells.")
    cells._check_edits()
    if cells._order is not None:
        raise ValueError(
            "Pass cells without .shuffle() or .sample(). Training shuffles them, and train(order=...) "
            "chooses another order."
        )
    return cells


def column_of(cells: Cells, key: str) -> pd.Series:
    """Read one column, where `cells.obs` would read all. If that has been read, it may hold edits."""
    if "obs" not in vars(cells):
        with suppress(KeyError, ConflictError):
            return cells._selection.series(key)
    if key in cells.obs:
        return cells.obs[key]
    raise KeyError(f"These cells have no obs column {key!r}. They have {list(cells.obs.columns)}.")


def digest(names: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(str, names)).encode()).hexdigest()


def categories_of(cells: Cells, key: str) -> pd.Index:
    """Return a column's labels, with those that only other parts of a split have where they are known."""
    column = column_of(cells, key)
    labels = cells._selection.categories.get(key)
    return pd.Index(np.asarray(column.astype("category").cat.categories if labels is None else labels))


def has_column(cells: Cells, key: str) -> bool:
    try:
        column_of(cells, key)
    except KeyError:
        return False
    return True


def labels_in(cells: Cells, key: str) -> pd.Index:
    """Return the labels that these cells have, in the order of the column's categories."""
    return pd.Index(np.asarray(_used_categories(cells, key).categories))


def _with_more_labels(key: str, labels: pd.Index, more: pd.Index) -> pd.Index:
    """Return `labels`, and after them those of `more` that are new."""
    new = more.difference(labels, sort=False)
    if len(new) and len(labels) and isinstance(new[0], str) != isinstance(labels[0], str):
        raise TypeError(
            f"The {key!r} labels {new[:3].tolist()} and {labels[:3].tolist()} mix text with numbers, which "
            "scvi-tools cannot sort. Give them one type with .assign()."
        )
    return labels.append(new) if len(new) else labels


def still_untrained(cells: Cells, untrained: Untrained) -> dict[str, list[object]]:
    """Return, by column, those of the labels that none of the cells has."""
    found = {key: set(labels_in(cells, key)) for key, labels in untrained.items() if labels}
    return {key: [label for label in labels if label not in found[key]] for key, labels in untrained.items()}


def refuse_untrained(cells: Cells, untrained: Untrained, advice: str) -> None:
    for key, absent in still_untrained(cells, untrained).items():
        if found := [label for label in untrained[key] if label not in absent]:
            raise ValueError(
                f"The model does not know the {key!r} labels {found[:10]}: none of its own cells has them. "
                + advice
            )


def _codes_of(cells: Cells, key: str, labels: pd.Index) -> NDArray[np.int64]:
    found = _used_categories(cells, key)
    if lacking := int((found.codes < 0).sum()):
        raise ValueError(f"{lacking} cells have no {key!r}. Fill it with .assign(), or .subset() the others.")
    codes = labels.get_indexer(found.categories)
    if (codes < 0).any():
        raise ValueError(
            f"The model does not know the {key!r} labels {found.categories[codes < 0][:10].tolist()}. "
            f"It knows {len(labels)}, such as {labels[:10].tolist()}. Map them to those with .assign(), "
            "or add them with load_query_data()."
        )
    return np.asarray(codes[found.codes], np.int64)


def _classes_of(cells: Cells, key: str, labels: pd.Index) -> NDArray[np.int64]:
    """Return codes in which the last label stands for every cell that has none of the others."""
    if not has_column(cells, key):
        return np.full(len(cells), len(labels) - 1, np.int64)
    found = _used_categories(cells, key)
    # An unknown label and a missing value both have the code -1.
    codes = np.append(labels.get_indexer(found.categories), -1)
    return np.asarray(codes[found.codes] % len(labels), np.int64)


def _numbers_of(cells: Cells, key: str) -> NDArray[np.float32]:
    column = column_of(cells, key)
    if not pd.api.types.is_numeric_dtype(column):
        raise TypeError(f"The continuous covariate {key!r} holds {column.dtype}, not numbers.")
    values = np.asarray(column.to_numpy(np.float32, na_value=np.nan))
    if lacking := int((~np.isfinite(values)).sum()):
        raise ValueError(
            f"{lacking} cells have no finite {key!r}. Fill it with .assign(), or .subset() the others."
        )
    return values


def barcodes_of(cells: Cells) -> pd.Index:
    return cells.obs.index if "obs" in vars(cells) else cells._selection.barcodes()


def _used_categories(cells: Cells, key: str) -> pd.Categorical:
    return pd.Categorical(column_of(cells, key)).remove_unused_categories()
