"""`Cells.assign`: a column in which a label keeps its code, also from one part of the cells to another."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from cellpipes._catalog.encoding import (
    Column,
    as_labels,
    encode_column,
    find_labels,
    is_numeric,
    parts,
    unbox,
    without_unused,
)
from cellpipes._errors import ConflictError, listing
from cellpipes._feeds.selection import Ancestor, Assignment, Selection
from cellpipes._imports import pd
from cellpipes._obs.choosing import per_cell

Function = Callable[["pd.DataFrame"], Any]


def assign(selection: Selection, name: str, given: Any) -> Selection:
    """Return the selection with this column, which obs holds as it is given."""
    catalog = selection.catalog
    if catalog and name in {"index", *catalog.matrices, *(f"{key}_present" for key in catalog.present)}:
        raise ValueError(f"The batches already have the key {name!r}. Choose another name.")
    function = given if callable(given) else None
    values = given if function is None else function(selection.obs())
    series = per_cell(selection, values, name)
    if function is not None:
        _require_same_values(selection, name, function, series)
    if _are_labels(selection, name, unbox(series), is_one=_is_one_value(values)):
        column = _coded(selection, name, unbox(series), values, function)
    else:
        column = encode_column(series, name)
    return selection.with_column(Assignment(name, function), series, column)


def known_labels(selection: Selection, name: str) -> pd.Index | None:
    """Return the labels that have codes in this column, or would have if it were named in `obs=`."""
    if (labels := labels_in_use(selection, name)) is not None:
        return labels
    if selection.catalog and name in selection.catalog.obs_names():
        with suppress(ConflictError, TypeError):  # Such a column has no codes to keep.
            stored = unbox(selection.catalog.obs_values(name, code_text=True).series)
            return encode_column(stored, name).categories if not is_numeric(stored) else None
    return None


def labels_in_use(selection: Selection, name: str) -> pd.Index | None:
    """Return the labels of a column that the batches hold as codes, or that `categories=` names."""
    labels = selection.categories.get(name)
    return selection.catalog.fixed_labels(name) if labels is None and selection.catalog else labels


def require_known_in_split(selection: Selection, name: str, labels: pd.Index) -> None:
    """Refuse to number new labels from one part of a split alone."""
    if selection.split_from is None or _drops_unknown(selection, name):
        return
    known = known_labels(selection, name)
    if len(new := labels if known is None else labels[find_labels(known, labels) < 0]):
        raise ValueError(
            f"These cells are one part of a split, and another part could give the new {name!r} labels "
            f"{listing(new, 5)} other codes. Add the column before .split(), or list the labels of all "
            "parts, as in pandas.Categorical(values, categories=labels)."
        )


def _is_one_value(values: Any) -> bool:
    return bool(pd.api.types.is_scalar(values)) or getattr(values, "ndim", None) == 0


def _is_fixed(selection: Selection, name: str) -> bool:
    return selection.catalog is not None and selection.catalog.fixed_labels(name) is not None


def _drops_unknown(selection: Selection, name: str) -> bool:
    return selection.catalog is not None and selection.catalog.drops_unknown and _is_fixed(selection, name)


def _are_labels(selection: Selection, name: str, series: pd.Series, *, is_one: bool) -> bool:
    """Return whether the values get codes. Numbers do only in a column whose labels are numbers."""
    if series.dtype.kind not in "biufmMc":
        return True
    if (labels := labels_in_use(selection, name)) is None:
        return False
    if series.isna().all():
        return True
    if not is_numeric(series):
        return bool(labels.dtype.kind == series.dtype.kind)
    if is_numeric(labels) and (is_one or _is_fixed(selection, name)):
        return True
    if pd.to_numeric(labels.astype(object), errors="coerce").notna().any():
        raise TypeError(
            f"The batches hold {name!r} as codes, for labels such as {listing(labels, 3)}, so it is unclear "
            "whether the new numbers are labels too. If they are, pass pandas.Categorical(values). For the "
            "numbers themselves, give the column another name."
        )
    return False


def _coded(
    selection: Selection, name: str, series: pd.Series, values: Any, function: Function | None
) -> Column:
    """Encode labels. The column's own keep their codes, and new ones follow them."""
    found = as_labels(series, name)
    offered = _labels_of_function(selection, name, function, found) if function else None
    if offered is None:
        offered = (
            as_labels(unbox(values), name).categories if isinstance(values, pd.Series) else found.categories
        )
        is_listed = series.dtype == "category" and function is None
        if selection.split_from and not is_listed and _is_for_these_alone(selection, values):
            require_known_in_split(selection, name, offered)
    if (known := known_labels(selection, name)) is None:
        return encode_column(series, name, categories=None if offered.equals(found.categories) else offered)
    if _drops_unknown(selection, name):
        return encode_column(series, name, categories=known, unknown="missing")
    new = offered[find_labels(known, offered) < 0]
    return encode_column(series, name, categories=known.append(new) if len(new) else known)


def _is_for_these_alone(selection: Selection, values: Any) -> bool:
    if isinstance(values, pd.Series):
        return bool(values.index.isin(selection.barcodes()).all())
    return not _is_one_value(values)


def _call(function: Function, cells: Selection, since: Iterable[Assignment], name: str) -> pd.Series:
    """Call the user's function on other cells than it was written for, after those that came before it."""
    with warnings.catch_warnings(action="ignore"):
        obs = cells.obs()
        for earlier in since:
            before, obs = obs, obs.drop(columns=earlier.name, errors="ignore")
            if earlier.function is not None:
                with suppress(Exception):  # That matters only if `function` needs the column.
                    obs[earlier.name] = per_cell(cells, earlier.function(before), earlier.name).array
        return unbox(per_cell(cells, function(obs), name))


def _labels_of_function(
    selection: Selection, name: str, function: Function, found: pd.Categorical
) -> pd.Index | None:
    """Return the function's labels for the widest cells that these came from, if they include `found`."""
    if not selection.ancestors:
        return None
    # A function may fail in any way on other cells, such as those that a filter was meant to remove.
    with suppress(Exception):
        # Categories that are there without any cell depend on none, which saves reading an atlas's obs.
        empty = _call(function, selection.take(np.empty(0, np.int64)), (), name)
        if len(found.categories) and empty.cat.categories.equals(found.categories):
            return found.categories
    used = without_unused(found).categories
    for ancestor in selection.ancestors:
        with suppress(Exception):
            labels = functools.reduce(pd.Index.union, _labels_by_slice(selection, ancestor, name, function))
            if (find_labels(labels, used) >= 0).all():
                return labels
    return None


def _labels_by_slice(
    selection: Selection, ancestor: Ancestor, name: str, function: Function
) -> Iterator[pd.Index]:
    cells = ancestor.of(selection)
    for part in parts(len(cells)):
        some = cells.take(np.arange(part.start, part.stop))
        yield as_labels(_call(function, some, ancestor.since, name), name).categories


def _require_same_values(selection: Selection, name: str, function: Function, series: pd.Series) -> None:
    """Refuse a function that would mean something else in each part of a split, as a quantile does."""
    if (ancestor := selection.split_from) is None or not len(selection):
        return
    whole = ancestor.of(selection)
    try:
        everyone = _call(function, whole, ancestor.since, name)
    except Exception:  # It needs a column that only this part has. New labels are then refused later.
        return
    places = whole.positions_of(selection.rows_at(np.arange(len(selection))))
    own, expected = unbox(series), everyone.take(places).reset_index(drop=True)
    if own.dtype.kind == expected.dtype.kind == "f":
        # Sums may round otherwise over other rows.
        first, second = (each.to_numpy(np.float64, na_value=np.nan) for each in (own, expected))
        agrees = np.isclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)
    else:
        first, second = (each.to_numpy(object, na_value=None) for each in (own, expected))
        agrees = (first == second) | (own.isna() & expected.isna()).to_numpy()
    if not agrees.all():
        raise ValueError(
            f"These cells are one part of a split, and the function for {name!r} gives {(~agrees).sum()} of "
            "them other values than it does before the split, so the parts would disagree. Assign it before "
            f".split(). To compute it from this part alone, write part.assign({name}=function(part.obs))."
        )
