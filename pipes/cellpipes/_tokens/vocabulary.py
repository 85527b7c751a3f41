"""The `vocabulary` and `scale` of `tokenize`: from tables that go by name to tables that go by column."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cellpipes._errors import warn
from cellpipes._imports import pd
from cellpipes._matrix.columns import ColumnMap
from cellpipes._rowpass.operations import PerFeature
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import flat_list, has_names, look_up, unknown_names
from cellpipes._types import Array


class Vocabulary(NamedTuple):
    """Each token that a matrix's features have gets a slot, in the order of its first column."""

    # Each column's slot (int32), or -1 if it is dropped.
    slots: PerFeature
    # Each slot's token (int64).
    tokens: PerFeature

    def summing(self) -> ColumnMap | None:
        """Return the map from columns to slots, if some columns share one."""
        columns = ColumnMap(self.slots.values, len(self.tokens.values))
        return columns if columns.most_summed > 1 else None


def find_tables(
    key: str, matrix: MatrixSchema | None, vocabulary: object, scale: object
) -> tuple[Vocabulary | None, PerFeature | None]:
    """Return the vocabulary for this matrix's columns, and a divisor for each of its slots."""
    if isinstance(scale, Mapping):
        scale = pd.Series(dict(scale))
    if vocabulary is None:
        return None, None if scale is None else PerFeature(_positive(_scale_of_columns(key, matrix, scale)))
    tokens = _as_series(vocabulary)
    if matrix is None:
        raise ValueError(f"The features of {key!r} have no known names, so no vocabulary can be matched.")
    names = matrix.var().index
    own = np.append(tokens.to_numpy(), -1)[tokens.index.get_indexer(names)]
    is_known = own >= 0
    _report_dropped(key, names, is_known, tokens.index)
    slots = np.full(len(names), -1, np.int32)
    slots[is_known], used = pd.factorize(own[is_known])
    found = Vocabulary(PerFeature(slots), PerFeature(used))
    if scale is None:
        return found, None
    if isinstance(scale, pd.Series) and has_names(scale):
        # Any of a token's names will do, so a table by gene id serves the genes' aliases too.
        given = pd.DataFrame({"token": tokens.reindex(scale.index, fill_value=-1), "scale": scale})
    else:
        given = pd.DataFrame({"token": own, "scale": _scale_of_columns(key, matrix, scale)}, index=names)
    return found, PerFeature(_scale_of_tokens(key, given, pd.Series(own, names)[is_known]))


def _as_series(vocabulary: object) -> pd.Series:
    if not isinstance(vocabulary, Mapping | pd.Series):
        raise TypeError(
            f"vocabulary must be a mapping from feature names to tokens, not a {type(vocabulary).__name__}. "
            "Load a model's file yourself, as with json.load, and pass the dict."
        )
    tokens = vocabulary if isinstance(vocabulary, pd.Series) else pd.Series(dict(vocabulary), dtype=object)
    if tokens.empty:
        raise ValueError("The vocabulary is empty.")
    for name, token in tokens.items():
        is_integer = isinstance(token, int | np.integer) and not isinstance(token, bool)
        if not (is_integer and 0 <= int(token) < 1 << 63):
            raise ValueError(
                f"vocabulary must map names to integers of 0 or more that fit in an int64, not {name!r} to "
                f"{token!r}."
            )
    if tokens.index.has_duplicates:
        repeated = tokens.index[tokens.index.duplicated()][0]
        raise ValueError(f"The vocabulary has the name {repeated!r} more than once.")
    return tokens.astype(np.int64)


def _report_dropped(key: str, names: pd.Index, is_known: Array, listed: pd.Index) -> None:
    dropped = names[~is_known]
    if len(dropped) == len(names):
        raise KeyError(
            f"The vocabulary, with names like {listed[-3:].tolist()}, has no feature of {key!r}, which are "
            f"named like {names[:3].tolist()}. open(var_names=...) picks other names."
        )
    if len(dropped):
        warn(
            f"The vocabulary lacks {len(dropped)} of the {len(names)} features of {key!r} "
            f"({len(dropped) / len(names):.1%}), such as {dropped[0]!r}. They are dropped."
        )


def _scale_of_tokens(key: str, given: pd.DataFrame, own: pd.Series) -> Array:
    """Return the one scale of each of the features' tokens, in the order in which those first come."""
    given = given[given["token"].isin(own)]
    _positive(given["scale"].to_numpy(np.float64))
    distinct = given.drop_duplicates()
    if (clashes := distinct["token"].duplicated()).any():
        token = distinct["token"][clashes].iloc[0]
        first, second = distinct.index[distinct["token"] == token][:2]
        raise ValueError(
            f"{first!r} and {second!r} share the token {token}, so their values are summed, but they have "
            "different scales. Give them the same one."
        )
    _refuse_lacking(key, own.index[~own.isin(distinct["token"])])
    return np.array(distinct.set_index("token")["scale"].loc[own.unique()], np.float64)


def _scale_of_columns(key: str, matrix: MatrixSchema | None, scale: object) -> Array:
    if isinstance(scale, pd.Series) and has_names(scale):
        if matrix is None:
            raise unknown_names(key, "scale", "its values as an array")
        if not scale.index.equals(names := matrix.var().index):
            places = look_up(scale.index, names, "scale")
            _refuse_lacking(key, names[places < 0])
            scale = scale.iloc[places]
    values = flat_list(scale, "scale").astype(np.float64)
    if matrix is not None and len(values) != matrix.width:
        raise ValueError(f"scale has {len(values)} entries, but {key!r} has {matrix.width} features.")
    return values


def _refuse_lacking(key: str, lacking: pd.Index) -> None:
    if len(lacking):
        raise KeyError(f"scale lacks {len(lacking)} features of {key!r}, such as {lacking[0]!r}.")


def _positive(scale: Array) -> Array:
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise ValueError(
            "scale must be positive and finite. Give features that were never seen a scale of 1."
        )
    return scale
