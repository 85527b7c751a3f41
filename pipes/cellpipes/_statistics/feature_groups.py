"""From the groups that users give `Cells.qc` to column numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from cellpipes._catalog.features import OLD_NAMES
from cellpipes._errors import listing
from cellpipes._imports import pd
from cellpipes._stages.features import find_features
from cellpipes._stages.schema import MatrixSchema
from cellpipes._types import Array


def find_group(key: str, matrix: MatrixSchema, name: str, group: Any) -> Array:
    """Return the columns whose names start with a prefix, or one of a tuple, or that `select` would keep."""
    prefixes = (group,) if isinstance(group, str) else group
    if not (isinstance(prefixes, tuple) and prefixes and all(isinstance(each, str) for each in prefixes)):
        try:
            return find_features(key, matrix, group, "error")[0]
        except KeyError:
            absent = pd.Index(group).difference(matrix.var().index, sort=False)
            raise KeyError(
                f"{key!r} lacks some features of the group {name!r}: {listing(absent, 3)}. Its own are named "
                f'like {listing(matrix.var().index[:1])}. Several prefixes go in a tuple: ("RPS", "RPL").'
            ) from None
    var = matrix.var()
    if not (matches := _find_prefixes(var, prefixes)).any():
        raise KeyError(
            f"No feature of {key!r} starts with {listing(prefixes)}, so the group {name!r} would be empty. "
            + _hint(key, var, name, prefixes)
        )
    return np.flatnonzero(matches)


def _find_prefixes(var: pd.DataFrame, prefixes: tuple[str, ...]) -> Array:
    """Match the features' names, or else the names that `var_names=` replaced."""
    matches = _starts_with(var.index, prefixes)
    for column in reversed([each for each in var.columns if str(each).rstrip("_") == OLD_NAMES]):
        # A feature with no id keeps its old name, so its match says nothing of the others.
        if not (matches & (var[column].to_numpy(object) != var.index.to_numpy(object))).any():
            matches |= _starts_with(var[column], prefixes)
    return matches


def _starts_with(names: pd.Index | pd.Series, prefixes: tuple[str, ...]) -> Array:
    return np.array([isinstance(name, str) and name.startswith(prefixes) for name in names], bool)


def _hint(key: str, var: pd.DataFrame, name: str, prefixes: tuple[str, ...]) -> str:
    lowered = tuple(prefix.lower() for prefix in prefixes)
    if len(alike := var.index[_starts_with(var.index.astype(str).str.lower(), lowered)]):
        return f"Case matters: it has {listing(alike, 3)}."
    for column, values in var.items():
        if _starts_with(values, prefixes).any():
            mask = f"cells.var[{key!r}][{column!r}].str.startswith({prefixes!r}, na=False)"
            return f"Its var column {column!r} has such names, so pass {name}={mask}."
    return f"They are named like {listing(var.index[:3])}. Pass the group's features as a list or a mask."
