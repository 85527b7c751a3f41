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
    column = _column(cells, key)
    labels = cells.categories.get(key)
    return pd.Index(np.asarray(column.astype("category").cat.categories if labels is None else labels))


def absent_labels(cells: Cells, key: str, labels: Iterable[object]) -> list[object]:
    """Return those of `labels` that none of the cells has."""
    found = set(_column(cells, key).unique())
    return [label for label in labels if label not in found]


def find_untrained(cells: Cells, untrained: Mapping[str, Sequence[object]]) -> str | None:
    """Return a sentence about the `untrained` labels that these cells have, or None if they have none."""
    for key, labels in untrained.items():
        absent = absent_labels(cells, key, labels) if labels else []
        if found := [label for label in labels if label not in absent]:
            return f"The model does not know the {key!r} labels {found[:10]}: none of its own cells has them."
    return None


def codes_of(cells: Cells, key: str, labels: pd.Index) -> NDArray[np.int64]:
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


def numbers_of(cells: Cells, key: str) -> NDArray[np.float32]:
    column = _column(cells, key)
    if not pd.api.types.is_numeric_dtype(column):
        raise TypeError(f"The continuous covariate {key!r} holds {column.dtype}, not numbers.")
    values = np.asarray(column.to_numpy(np.float32, na_value=np.nan))
    if lacking := int((~np.isfinite(values)).sum()):
        raise ValueError(
            f"{lacking} cells have no finite {key!r}. Fill it with .assign(), or .subset() the others."
        )
    return values


def barcode_digest(cells: Cells) -> str:
    return digest(cells.obs.index if "obs" in vars(cells) else cells._selection.barcodes())


def _column(cells: Cells, key: str) -> pd.Series:
    """Read one column, where `cells.obs` would read all. If that has been read, it may hold edits."""
    if "obs" not in vars(cells):
        with suppress(KeyError, ConflictError):
            return cells._selection.series(key)
    if key in cells.obs:
        return cells.obs[key]
    raise KeyError(f"These cells have no obs column {key!r}. They have {list(cells.obs.columns)}.")
