"""Check what a stage is given: statistics of features, totals of cells, and values to take logarithms of.

The median total, which `normalize` aims for where it is given no target.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._cache.matrices import DeviceCache
from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._errors import listing, warn
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._partners.reading import owner_of
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import MatrixSchema, value_at
from cellpipes._stages.transforms import MatrixStage, has_names, unknown_names
from cellpipes._statistics.passes import CellCoverage, Pass, pass_over, source_rows
from cellpipes._statistics.qc import TOTAL, SumStage
from cellpipes._torch.nodes import StageNode, feed_of, flatten, schema_of
from cellpipes._types import Array, Rows
from cellpipes._values.arguments import as_array

# The names of the stages that end in a logarithm, and of those that leave logged values logged.
_LOGGING, _KEEPING = ("log1p", "clr", "tfidf"), ("select", "normalize")
_CELLS_IN_FILE = 8
# The check decodes at most this much in all. Opening a file counts as the second figure.
_MOST_BYTES, _FEWEST_BYTES_IN_FILE = 32 << 20, 256 << 10
# No count has a logarithm above this, even to base 2.
_HIGHEST_LOG = 30
# A cell's smallest few values are compared, to within what float16 keeps of them. Values that are no
# logarithms pass one comparison in fifty, so several are required.
_SMALLEST, _TOLERANCE, _FEWEST_COMPARISONS = 4, 0.01, 4


def _is_numbered(statistics: object) -> bool:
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
    if matrix is None and not _is_numbered(statistics):
        raise unknown_names(key, "statistics", "statistics.reset_index(drop=True)")
    if matrix is not None:
        names, is_measured = matrix.var().index, np.asarray(matrix.measured().patterns.any(axis=0))
        if not names.equals(table.index):
            places = _match(key, names, is_measured, table.index)  # The place -1 picks the added row.
            values = np.vstack([values, [np.nan] * len(columns)])[places]
            is_spoiled = np.append(is_spoiled, False)[places]
    if (spoiled := names[is_spoiled & is_measured]).size:
        raise ValueError(
            f"statistics has NaN for {len(spoiled)} of the {len(names)} features of {key!r}, such as "
            f"{spoiled[0]!r}, since their values had NaN or came from one cell. Leave out those cells, or "
            "those features with .select(), or fill in the table."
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


def warn_if_logged(pipe: StageNode, key: str, stage: str) -> None:
    """Look at the earlier stages, and at a few cells of each file unless it stores integers."""
    problem, source = f".{stage}({key!r}) takes logarithms of values that are already logged", key
    for earlier in reversed(flatten(pipe)[1]):
        if earlier.name == "map":
            return
        if isinstance(earlier, MatrixStage) and earlier.out == source:
            if earlier.name in _LOGGING:
                warn(f"{problem}, by .{earlier!r}. Leave out one of the two.")
            if earlier.name not in _KEEPING:
                return
            source = earlier.key
    if not isinstance(feed := feed_of(pipe), SelectionFeed):
        return
    selection = feed.selection
    if (owner := owner_of(selection, source)) is not None:
        selection, source = owner.cells, source.removeprefix(f"{owner.prefix}_")
    if names := _logged_files(selection, source):
        warn(
            f"{problem}, to judge by a few cells of {listing(names, 3)}. If the counts are in a layer, open "
            'that, as in matrices={"X": "layers/counts"}. Otherwise leave out this stage for such files.'
        )


def _logged_files(selection: Selection, key: str) -> list[str]:
    catalog = selection.catalog
    if catalog is None or (matrix := catalog.matrices.get(key)) is None:
        return []
    if matrix.dtype.kind != "f" or isinstance(matrix, DeviceCache):
        return []
    files, profile = catalog.pairings, matrix.read_profile
    starts = np.cumsum([0, *(file.n_cells for file in files)])
    # Each file's first cell, or its end. Cells that lie together are read together.
    rows = None if selection.rows is None else np.sort(selection.rows)
    edges = starts if rows is None else np.searchsorted(rows, starts.astype(rows.dtype))
    used = np.flatnonzero(np.diff(edges))
    cost = max(profile.row_bytes * max(profile.chunk_rows, _CELLS_IN_FILE), _FEWEST_BYTES_IN_FILE)
    spread = np.linspace(0, len(used) - 1, min(len(used), int(_MOST_BYTES // cost))).astype(int)
    names = []
    for file in used[spread].tolist():
        own = np.arange(edges[file], min(edges[file] + _CELLS_IN_FILE, edges[file + 1]))
        own = own if rows is None else np.unique(rows[own]).astype(np.int64)
        if profile.chunk_rows > _CELLS_IN_FILE:
            own = own[own < own[0] + profile.chunk_rows]
        # What cannot be read is reported when a batch needs it, with the batches before it delivered.
        with contextlib.suppress(OSError, ValueError):
            if _are_logged(_values_of(matrix, own)):
                names.append(files[file].label or files[file].name)
    return names


def _values_of(matrix: RowReader, rows: Rows) -> list[Array]:
    found = matrix.read(rows)
    cells = (
        [found.data[start:end] for start, end in zip(found.starts, found.ends, strict=True)]
        if isinstance(found, RowSpans)
        else list(found)
    )
    return [values[values != 0].astype(np.float64) for values in cells if values.any()]


def _are_logged(cells: list[Array]) -> bool:
    """Return whether undoing a logarithm shows an order in the values that they lack as they are.

    Small values alone prove nothing, since normalised and fractional counts have them too.
    """
    values = np.concatenate([np.empty(0), *cells])
    if not ((values > 0) & (values < _HIGHEST_LOG)).all() or (values == np.rint(values)).all():
        return False
    for base in (np.e, 2, 10):
        undone = [np.expm1(np.log(base) * each) for each in cells]
        if any(shows(undone) and not shows(cells) for shows in (_are_multiples, _have_one_total)):
            return True
    return False


def _are_multiples(cells: list[Array]) -> bool:
    """Return whether most cells look like counts times a factor of their own."""
    smallest = [np.unique(values)[:_SMALLEST] for values in cells]
    ratios = [values[1:] / values[0] for values in smallest if len(values) > 1]
    whole = [each for each in ratios if np.abs(each - np.rint(each)).max() < _TOLERANCE and each[-1] < 1e4]
    return sum(map(len, whole)) >= _FEWEST_COMPARISONS and 2 * len(whole) > len(ratios)


def _have_one_total(cells: list[Array]) -> bool:
    totals = np.array([values.sum() for values in cells])
    return len(totals) >= _FEWEST_COMPARISONS and bool(np.ptp(totals) < 1e-4 * totals.max())


class _TotalStage(Stage):
    """Finds each cell's total, or 0 if it lacks the matrix. The pass's key is the matrix or a column."""

    name = "normalize"

    def __init__(self, over: Pass, coverage: CellCoverage, *, is_column: bool) -> None:
        self._over, self._coverage = over, coverage
        self._sum = None if is_column else SumStage(over, np.zeros((0, 0), bool), self.name)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Array:
        if self._sum is None:
            totals = as_array(value_at(batch, self._over.key, self.name)).astype(np.float64).reshape(-1)
        else:
            totals = self._sum(batch, info, resources)[:, TOTAL]
        if self._coverage.has_absent_cells:
            totals[self._coverage.patterns_of(source_rows(self._over, batch, info, len(totals))) < 0] = 0
        return totals


def median_total(pipe: IterDataPipe[Any], key: str, totals: str | None) -> float:
    """Return the median of the matrix's row sums, or of the column `totals`. Empty cells are left out."""
    of_matrix = pass_over(pipe, key)
    over = of_matrix if totals is None else pass_over(pipe, totals)
    parts = over.run([_TotalStage(over, CellCoverage(of_matrix), is_column=totals is not None)], "median of")
    found = np.concatenate([np.empty(0), *(part[(part > 0) & np.isfinite(part)] for part in parts)])
    if not len(found):
        raise ValueError(
            f"No cell has a positive total in {over.key!r}, so there is no median. Pass a target_sum."
        )
    return float(np.median(found, overwrite_input=True))
