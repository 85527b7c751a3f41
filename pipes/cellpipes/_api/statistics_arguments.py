"""Check the statistics of features and the totals of cells that users pass to stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from cellpipes._api.feature_arguments import has_names, unknown_names
from cellpipes._datapipes.known_batches import schema_of
from cellpipes._datapipes.nodes import StageNode, feed_of
from cellpipes._errors import warn
from cellpipes._feeds.paired import owner_of
from cellpipes._feeds.selection import SelectionFeed
from cellpipes._imports import pd
from cellpipes._stages.schema import MatrixSchema
from cellpipes._types import Array


def is_numbered(statistics: object) -> bool:
    """Return whether a table goes by position. A column of text may be names that were read as a column."""
    return (
        isinstance(statistics, pd.DataFrame)
        and not has_names(statistics)
        and all(dtype.kind in "biuf" for dtype in statistics.dtypes)
    )


def find_statistics(
    key: str, matrix: MatrixSchema | None, statistics: object, columns: Sequence[str]
) -> Array:
    """Return a row for each of these columns, with an entry for each feature: NaN where any is unknown.

    Features are matched by name. With no `matrix`, the table must be numbered, and goes by position.
    """
    table = _checked_table(statistics, columns)
    values = np.array(table.to_numpy(np.float64, na_value=np.nan))
    names, is_measured = table.index, np.ones(len(table), bool)
    # With no mean and a known total, no cell measured the feature. Any other NaN is a failure.
    totals = np.asarray(cast("pd.DataFrame", statistics).get("total", 0), np.float64)
    is_spoiled = np.isnan(values).any(axis=1) & (~np.isnan(values[:, 0]) | np.isnan(totals))
    if matrix is None and not is_numbered(statistics):
        raise unknown_names(key, "statistics", "statistics.reset_index(drop=True)")
    if matrix is not None:
        names, is_measured = matrix.var().index, np.asarray(matrix.measured().patterns.any(axis=0))
        if not names.equals(table.index):
            places = _match(key, names, is_measured, table.index)  # The place -1 picks the added row.
            values = np.vstack([values, [np.nan] * len(columns)])[places]
            is_spoiled = np.append(is_spoiled, False)[places]
    if (spoiled := names[is_spoiled & is_measured]).size:
        raise ValueError(
            f"statistics has NaN for {len(spoiled)} features of {key!r}, such as {spoiled[0]!r}, since their "
            "values had NaN or came from one cell. Leave out those cells, or those features with .select(), "
            "or fill in the table."
        )
    if (is_infinite := np.isinf(values).any(axis=1)).any():
        raise ValueError(f"statistics has an infinite value for {names[is_infinite][0]!r}.")
    is_unknown = np.isnan(values).any(axis=1)
    if (lost := names[is_unknown & is_measured]).size:
        problem = (
            f"statistics has NaN for {len(lost)} of the {len(names)} features of {key!r}, such as {lost[0]!r}"
        )
        if is_unknown.all():
            raise ValueError(f"{problem}. Take it from cells that have this matrix.")
        warn(f"{problem}. They become zeros, as they are in the cells that the table describes.")
    values[is_unknown] = np.nan
    return np.ascontiguousarray(values.T)


def _checked_table(statistics: object, columns: Sequence[str]) -> pd.DataFrame:
    if not isinstance(statistics, pd.DataFrame):
        raise TypeError(
            "statistics must be a DataFrame by feature, as pipe.statistics(key) returns, "
            f"not a {type(statistics).__name__}."
        )
    if statistics.index.nlevels > 1:
        raise ValueError(
            "statistics has a row for each group and feature. Take it without by=, or choose one group, as "
            "in statistics.loc[group]."
        )
    for name in columns:
        if list(statistics.columns).count(name) != 1:
            raise KeyError(f"statistics needs one column {name!r}, and has {list(statistics.columns)[:10]}.")
        if statistics[name].dtype.kind not in "fiu":
            raise TypeError(f"The column {name!r} of statistics holds {statistics[name].dtype}, not numbers.")
    return statistics[list(columns)]


def _match(key: str, names: pd.Index, is_measured: Array, listed: pd.Index) -> Array:
    """Return each name's place in `listed`. A feature that no file measured may have none, which is -1."""
    if not isinstance(listed, pd.RangeIndex):  # pandas reads Entrez ids from a CSV file as numbers.
        names, listed = names.astype(str), listed.astype(str)
    repeats = listed.duplicated(keep=False)
    if (unclear := names[(names.duplicated(keep=False) | names.isin(listed[repeats])) & is_measured]).size:
        raise ValueError(
            f"The feature name {unclear[0]!r} occurs more than once in {key!r} or in statistics, so they "
            "cannot be matched. Open the data with var_names= set to a column of unique ids."
        )
    places: Array = np.append(np.flatnonzero(~repeats), -1)[listed[~repeats].get_indexer(names)]
    if (absent := names[(places < 0) & is_measured]).size:
        advice = (
            f"To keep those, first write .select({key!r}, statistics.index, missing='zero')."
            if (places >= 0).any()
            else "Its index must hold the names: read a saved table with index_col=0."
        )
        raise KeyError(
            f"statistics lacks {len(absent)} of the {len(names)} features of {key!r}, such as {absent[0]!r}. "
            f"Its own are named like {listed[:3].tolist()}. {advice}"
        )
    return places


def check_totals(pipe: StageNode, key: str, totals: object) -> None:
    """Refuse a column that cannot be each cell's total. Only batches show what users' code makes of it."""
    if not isinstance(totals, str):
        raise TypeError(
            f"totals names a batch key, and cannot be a {type(totals).__name__}. "
            'Write cells.assign(total=values), and then pass totals="total".'
        )
    schema, feed = schema_of(pipe), feed_of(pipe)
    if not schema.is_complete:
        return
    if totals not in schema.other_keys:
        raise KeyError(
            f".normalize() found no column {totals!r} in the batch, which has {list(schema.other_keys)}. "
            f"Ask for it with cellpipes.open(data, obs=[{totals!r}]), or add it with .assign()."
        )
    if not isinstance(feed, SelectionFeed):
        return
    owner, origin = owner_of(feed.selection, totals), schema.matrices[key].origin
    selection, prefix = (feed.selection, "") if owner is None else (owner.cells, f"{owner.prefix}_")
    name = totals.removeprefix(prefix)
    if prefix != origin.prefix:
        raise ValueError(
            f"totals={totals!r} is not of the cells in {key!r}. Pass totals={origin.prefix + name!r}."
        )
    if (catalog := selection.catalog) is None:
        return
    if name in selection.assigned:
        column = selection.assigned[name][1]
        values = column.values
    elif name in catalog.columns:
        column = catalog.columns[name]
        values = selection.pick(column.values)
    else:
        return
    if column.categories is not None or values.dtype == bool:
        raise TypeError(
            f"totals={totals!r} holds labels, not numbers. Convert it, and add it with .assign()."
        )
    is_bad = ~((values >= 0) & np.isfinite(values))
    if (
        source := (origin.present_key or "").removeprefix(prefix).removesuffix("_present")
    ) in catalog.present:
        is_bad &= selection.pick(catalog.present[source])
    if is_bad.any():
        first = int(is_bad.argmax())
        raise ValueError(
            f"totals={totals!r} is negative, infinite or missing for {is_bad.sum()} of the cells, such as "
            f"{selection.barcode_at(first)!r} ({values[first]:g}). Fill these in, or .subset() them away."
        )
