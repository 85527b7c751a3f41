"""From the features and scales that users name to column numbers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cellpipes._errors import warn
from cellpipes._imports import pd
from cellpipes._stages.schema import MatrixSchema
from cellpipes._types import Array
from cellpipes._values.arguments import as_array, is_mask, mask_array


def has_names(values: object) -> bool:
    """Return whether `values` has an entry for each feature by name, and not by position."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return not values.index.equals(pd.RangeIndex(len(values)))
    return isinstance(values, Mapping)


def unknown_names(key: str, argument: str, by_position: str) -> ValueError:
    return ValueError(
        f"{argument} goes by name, but the features of {key!r} have no known names here: a .map() or a "
        "third-party stage made it, or pipes that differ were combined. Add this stage earlier, to each "
        f"pipe. Or, if you know that the order is right, pass {by_position}."
    )


def _flat(values: object, what: str) -> Array:
    if isinstance(values, range) and values[50_000_000:]:  # A genome has 6 million tiles of 500 bases.
        raise ValueError(f"{what} is {values}, and a range may list at most 50,000,000 features.")
    array = as_array(values)
    if array.ndim != 1:
        raise TypeError(
            f"{what} must be a flat, ordered list, not a {type(values).__name__} of shape {array.shape}."
        )
    return array


def _look_up(known: pd.Index, names: pd.Index, owner: str) -> Array:
    """Return each name's place in `known`, or -1. A repeated name is an error only if it is asked for."""
    repeats = known.duplicated(keep=False)
    if (ambiguous := names[names.isin(known[repeats])]).size:
        raise ValueError(
            f"{owner} has the feature name {ambiguous[0]!r} more than once. Use positions, or open the data "
            "with var_names= set to a column of unique ids."
        )
    places = np.append(np.flatnonzero(~repeats), -1)
    return np.asarray(places[known[~repeats].get_indexer(names)])


def find_features(
    key: str, matrix: MatrixSchema | None, features: object, missing: str
) -> tuple[Array, pd.Index | None, int | None]:
    """Return the features' column numbers (-1 if absent), their names if named, and the width expected."""
    if missing not in ("error", "zero"):
        raise ValueError(f'missing must be "error" or "zero", not {missing!r}.')
    width = None if matrix is None else matrix.width
    if is_mask(features):
        mask = mask_array(features, "features")
        if matrix is None and has_names(features):
            raise unknown_names(key, "The mask", "mask.to_numpy()")
        if matrix is not None and has_names(features) and not features.index.equals(matrix.var().index):
            features = features.index[mask]  # A mask from another table.
        else:
            features = mask
    wanted = _flat(features, "features")
    if wanted.dtype == object and is_mask(boxed := pd.Series(wanted)):
        wanted = mask_array(boxed, "features")
    if wanted.dtype == bool:
        if width not in (None, len(wanted)):
            raise ValueError(f"The mask has {len(wanted)} entries, but {key!r} has {width} features.")
        wanted, width = np.flatnonzero(wanted), len(wanted)
    if not len(wanted):
        raise ValueError(f"No feature of {key!r} was selected.")
    names = pd.Index(wanted)
    if names.has_duplicates:
        raise ValueError(f"The feature {names[names.duplicated()].tolist()[0]!r} is selected more than once.")
    if wanted.dtype.kind in "iu":
        if wanted.min() < 0 or (width is not None and wanted.max() >= width):
            raise IndexError(
                f"Features {wanted.min()} to {wanted.max()} are out of range for {key!r} ({width})."
            )
        return wanted.astype(np.int64), None, width
    if matrix is None:
        raise ValueError(
            f"The features of {key!r} have no known names. Select them by position or with a mask."
        )
    known = matrix.var().index
    sources = _look_up(known, names, repr(key))
    _report_absent(key, names[sources < 0], len(names), known, missing)
    return sources, names, width


def _report_absent(key: str, absent: pd.Index, asked: int, known: pd.Index, missing: str) -> None:
    if absent.empty:
        return
    share = len(absent) / asked
    lack = f"{key!r} lacks {len(absent)} of the {asked} features ({share:.1%}), such as {absent[0]!r}"
    if len(absent) == asked:
        raise KeyError(
            f"{lack}. Its own are named like {known[:3].tolist()}; open(var_names=...) picks other names."
        )
    if missing == "error":
        raise KeyError(f'{lack}. Pass missing="zero" to fill them with zeros.')
    warn(f"{lack}. They are filled with zeros.")


def find_scale(key: str, matrix: MatrixSchema | None, scale: object) -> Array:
    """Return a positive number for each feature. A mapping or a Series is aligned by feature name."""
    if isinstance(scale, Mapping):
        scale = pd.Series(dict(scale))
    if isinstance(scale, pd.Series) and has_names(scale):
        if matrix is None:
            raise unknown_names(key, "scale", "its values as an array")
        known = matrix.var().index
        if not scale.index.equals(known):
            places = _look_up(scale.index, known, "scale")
            if (places < 0).any():
                raise KeyError(
                    f"scale lacks {(places < 0).sum()} features of {key!r}, such as {known[places < 0][0]!r}."
                )
            scale = scale.iloc[places]
    values = scale_by_position(key, matrix, scale)
    require_positive_scale(values)
    return values


def scale_by_position(key: str, matrix: MatrixSchema | None, scale: object) -> Array:
    values = _flat(scale, "scale").astype(np.float64)
    if matrix is not None and len(values) != matrix.width:
        raise ValueError(f"scale has {len(values)} entries, but {key!r} has {matrix.width} features.")
    return values


def require_positive_scale(values: Array) -> None:
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(
            "scale must be positive and finite. Give features that were never seen a scale of 1."
        )
