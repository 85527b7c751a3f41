"""obs columns as a model's codes and numbers."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cellpipes import Cells
from cellpipes._errors import ConflictError


def digest(names: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(str, names)).encode()).hexdigest()


def categories_of(cells: Cells, key: str) -> pd.Index:
    """Return a column's labels, with those that only other parts of a split have where they are known."""
    column = column_of(cells, key)
    labels = cells.categories.get(key)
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


def with_more_labels(key: str, labels: pd.Index, more: pd.Index) -> pd.Index:
    """Return `labels`, and after them those of `more` that are new."""
    new = more.difference(labels, sort=False)
    if len(new) and len(labels) and isinstance(new[0], str) != isinstance(labels[0], str):
        raise TypeError(
            f"The {key!r} labels {new[:3].tolist()} and {labels[:3].tolist()} mix text with numbers, which "
            "scvi-tools cannot sort. Give them one type with .assign()."
        )
    return labels.append(new) if len(new) else labels


def absent_labels(cells: Cells, key: str, labels: Iterable[object]) -> list[object]:
    """Return those of `labels` that none of the cells has."""
    found = set(column_of(cells, key).unique())
    return [label for label in labels if label not in found]


def find_untrained(cells: Cells, untrained: Mapping[str, Sequence[object]]) -> str | None:
    """Return a sentence about the `untrained` labels that these cells have, or None if they have none."""
    for key, labels in untrained.items():
        absent = absent_labels(cells, key, labels) if labels else []
        if found := [label for label in labels if label not in absent]:
            return f"The model does not know the {key!r} labels {found[:10]}: none of its own cells has them."
    return None


def codes_of(cells: Cells, key: str, labels: pd.Index) -> NDArray[np.int64]:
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


def codes_or_unlabeled(cells: Cells, key: str, labels: pd.Index) -> NDArray[np.int64]:
    """Return codes in which the last label stands for every cell that has none of the others."""
    if not has_column(cells, key):
        return np.full(len(cells), len(labels) - 1, np.int64)
    found = _used_categories(cells, key)
    # An unknown label and a missing value both have the code -1.
    codes = np.append(labels.get_indexer(found.categories), -1)
    return np.asarray(codes[found.codes] % len(labels), np.int64)


def numbers_of(cells: Cells, key: str) -> NDArray[np.float32]:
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


def column_of(cells: Cells, key: str) -> pd.Series:
    """Read one column, where `cells.obs` would read all. If that has been read, it may hold edits."""
    if "obs" not in vars(cells):
        with suppress(KeyError, ConflictError):
            return cells._selection.series(key)
    if key in cells.obs:
        return cells.obs[key]
    raise KeyError(f"These cells have no obs column {key!r}. They have {list(cells.obs.columns)}.")
