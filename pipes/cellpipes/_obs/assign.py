"""`Cells.assign`: add or replace a column, so that a label keeps its code, also in all parts of the cells."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cellpipes._catalog.encoding import (
    Column,
    as_labels,
    codes_agree,
    encode_column,
    find_labels,
    is_numeric,
    unbox,
)
from cellpipes._errors import ConflictError, listing, warn
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._obs.choosing import per_cell
from cellpipes._plan.seeds import digest
from cellpipes._values.tensors import as_array

# A function on a subset reads the obs of all cells. For this many, that takes a few GB.
_MOST_SOURCE_CELLS = 1 << 24
_MOST_NAMED = 5
_UNDO = "To discard the edits, write `del cells.obs`. For a table of your own, edit cells.obs.copy()."


def assign(selection: Selection, name: str, given: Any) -> Selection:
    """Return the selection with this column, which obs holds as it is given."""
    catalog = selection.catalog
    if catalog and name in {"index", *catalog.matrices, *(f"{key}_present" for key in catalog.present)}:
        raise ValueError(f"The batches already have the key {name!r}. Choose another name.")
    values = given(selection.obs()) if callable(given) else given
    if isinstance(values, np.ndarray | torch.Tensor) and values.ndim == 2:
        return derive.add_array(selection, name, as_array(values))
    series = per_cell(selection, values, name)
    own = unbox(series)
    is_one = pd.api.types.is_scalar(values) or getattr(values, "ndim", None) == 0
    are_labels = _are_labels(selection, name, own, is_one=is_one)
    if are_labels:
        own = pd.Series(as_labels(own, name))
    # The labels are numbered from `widest`, which may have values for other cells too.
    widest = values if isinstance(values, pd.Series) else own
    known_for_all = {key: each for key, each in selection.source_columns.items() if key != name}
    known = known_labels(selection, name) if are_labels else None
    are_new = are_labels and _needs_numbering(known, own.cat.categories)
    if callable(given) and selection.rows is not None:
        if selection.is_split or are_new:
            widest = known_for_all[name] = _call_on_source(selection, name, given, own)
    elif selection.is_split and are_labels and not is_one and series.dtype != "category":
        has_other_cells = widest is not own and not widest.index.isin(selection.barcodes()).all()
        if not has_other_cells:
            require_known_labels(selection, name, own.cat.categories)
    if are_new and is_one:
        known = _labels_of_other_subsets(selection, name, known)
    column = _encode_labels(selection, name, known, own, widest) if are_labels else encode_column(own, name)
    if are_new:
        _require_codes_of_other_subsets(selection, name, column.categories)
    assigned = {**selection.assigned, name: (series, column)}
    return replace(selection, assigned=assigned, source_columns=known_for_all)


def _needs_numbering(known: pd.Index | None, labels: pd.Index) -> bool:
    """Return whether another subset could give these labels other codes."""
    # Intervals, as `pandas.qcut` makes them of a subset's values, are numbered by their bounds.
    return not isinstance(labels, pd.IntervalIndex) and len(_new_labels(known, labels)) > 0


def _labels_of_other_subsets(selection: Selection, name: str, known: pd.Index | None) -> pd.Index | None:
    """Return the labels that one new label follows. Such a label tells subsets apart, as for `concat`."""
    if selection.catalog is None or selection.rows is None:
        return known
    earlier, subsets = selection.catalog.codings.of_subsets.get(name, (known, set()))
    if not subsets - {digest(selection.rows)}:
        return known
    return earlier if known is None or (len(known) < len(earlier) and codes_agree(known, earlier)) else known


def _require_codes_of_other_subsets(selection: Selection, name: str, labels: pd.Index) -> None:
    """Refuse to give a code another label than it has in another subset of the same source."""
    if selection.catalog is None or selection.rows is None:
        return
    noted, subset = selection.catalog.codings.of_subsets, digest(selection.rows)
    earlier, subsets = noted.get(name, (labels, set()))
    if not codes_agree(earlier, labels):
        if subset not in subsets:
            raise ValueError(
                f"The codes of {name!r} would stand for {listing(labels, 5)} in these cells, but they stand "
                f"for {listing(earlier, 5)} in another subset. Add the column before .subset() or .split(), "
                "or give each subset all the labels, as in pandas.Categorical(values, categories=labels). "
                "If the columns are unrelated, choose another name, or open the cells again."
            )
        # A subset that gets other labels than before begins a new column, as in a loop over targets.
        earlier, subsets = labels, set()
    subsets.add(subset)
    noted[name] = max(earlier, labels, key=len), subsets


def _call_on_source(
    selection: Selection, name: str, function: Callable[[pd.DataFrame], Any], own: pd.Series
) -> pd.Series:
    """Return the function's values for all cells of the source, or raise if they do not fit `own`."""

    def refusal(problem: str) -> ValueError:
        kind, verb = ("one part of a split", "split") if selection.is_split else ("a subset", "subset")
        return ValueError(
            f"These cells are {kind}. So that all parts agree, the function for {name!r} is also called on "
            f"all cells that were opened, but {problem}. Assign it before .{verb}(). Or compute it from "
            f"these cells alone: cells.assign({name}=function(cells.obs)). For labels that other parts need "
            "too, wrap that in pandas.Categorical(values, categories=labels)."
        )

    if selection.n_rows > _MOST_SOURCE_CELLS:
        raise refusal(f"they are more than the limit of {_MOST_SOURCE_CELLS:,}")
    source = Selection(selection.source, selection.n_rows)
    obs = source.obs().drop(columns=list(selection.assigned), errors="ignore")
    for key, column in selection.source_columns.items():
        obs[key] = column.array
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about cells that the user left out.
            everyone = per_cell(source, function(obs), name)
    except Exception as error:
        raise refusal(f"there it raises {error!r}") from error
    if not selection.is_split:
        if not own.dropna().isin(everyone.unique()).all():
            raise refusal("there it gives other labels")
    elif count := _count_differences(own, selection.pick(unbox(everyone)).reset_index(drop=True)):
        raise refusal(f"there it gives {count} of these cells other values")
    return everyone


def _count_differences(first: pd.Series, second: pd.Series) -> int:
    if first.dtype.kind == second.dtype.kind == "f":
        # Sums may round otherwise over other rows.
        one, other = (each.to_numpy(np.float64, na_value=np.nan) for each in (first, second))
        return int((~np.isclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True)).sum())
    one, other = (each.to_numpy(object, na_value=None) for each in (first, second))
    return int(((one != other) & (first.notna() | second.notna())).sum())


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
    if is_numeric(labels) and (is_one or _fixed_labels(selection, name) is not None):
        return True
    if pd.to_numeric(labels.astype(object), errors="coerce").notna().any():
        raise TypeError(
            f"The batches hold {name!r} as codes, for labels such as {listing(labels, 3)}, so it is unclear "
            "whether the new numbers are labels too. If they are, pass pandas.Categorical(values). For the "
            "numbers themselves, give the column another name."
        )
    return False


def _encode_labels(
    selection: Selection, name: str, known: pd.Index | None, labels: pd.Series, widest: pd.Series
) -> Column:
    """Encode labels. The column's own keep their codes, and the new ones of `widest` follow them."""
    offered = as_labels(unbox(widest), name).categories
    if known is None:
        return encode_column(labels, name, None if offered.equals(labels.cat.categories) else offered)
    if _drops_unknown(selection, name):
        return encode_column(labels, name, known, drops_unknown=True)
    new = _new_labels(known, offered)
    return encode_column(labels, name, known.append(new) if len(new) else known)


def require_known_labels(selection: Selection, name: str, labels: pd.Index) -> None:
    """Refuse to number new labels from one part of a split alone."""
    new = _new_labels(known_labels(selection, name), labels)
    if len(new) and not _drops_unknown(selection, name):
        raise ValueError(
            f"These cells are one part of a split, and another part could give the new {name!r} labels "
            f"{listing(new, 5)} other codes. Add the column before .split(), or list the labels of all "
            "parts, as in pandas.Categorical(values, categories=labels)."
        )


def _new_labels(known: pd.Index | None, labels: pd.Index) -> pd.Index:
    return labels if known is None else labels[find_labels(known, labels) < 0]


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
    return _fixed_labels(selection, name) if labels is None else labels


def _fixed_labels(selection: Selection, name: str) -> pd.Index | None:
    return selection.catalog.fixed_labels(name) if selection.catalog else None


def _drops_unknown(selection: Selection, name: str) -> bool:
    catalog = selection.catalog
    return catalog is not None and catalog.drops_unknown and catalog.fixed_labels(name) is not None


def check_edits(shown: object, original: pd.DataFrame | None, adopted: Collection[str]) -> None:
    """Refuse to pass over changes to our copy of obs, except in the columns that are now assigned."""
    if original is None or not isinstance(shown, pd.DataFrame) or not shown.index.equals(original.index):
        raise ValueError(
            "cells.obs was replaced, or its rows were changed, but it is a copy that batches do not see. "
            f"Choose rows with cells.subset(), and set columns with cells.assign(name=values). {_UNDO}"
        )
    columns = {name: column for name, column in shown.items() if name not in adopted}
    if edited := [name for name in columns if name in original and not columns[name].equals(original[name])]:
        raise ValueError(
            f"cells.obs was edited in {edited[:_MOST_NAMED]}, but it is a copy, so batches and queries "
            f"would use the old values. Write cells = cells.assign(**cells.obs[{edited}]). {_UNDO}"
        )
    if added := [name for name in columns if name not in original]:
        warn(
            f"cells.obs has the new columns {added[:_MOST_NAMED]}, but it is a copy, so batches and queries "
            "lack them. Write cells = cells.assign(name=values). Or edit cells.obs.copy()."
        )
