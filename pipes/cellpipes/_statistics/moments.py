"""The mean and variance of each feature in each group.

Threads read and transform the batches. These are then added in order, with the features divided among the
threads. Each feature so meets its cells in one order, whatever the batches and the number of threads, and
there are no partial results to hold.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._runtime.resources import Resources
from cellpipes._statistics import sums
from cellpipes._statistics.cells import CellCoverage, Groups, source_rows
from cellpipes._statistics.passes import Pass
from cellpipes._statistics.rows import HostRows, host_rows
from cellpipes._types import Array

# A thread's share of a batch must outweigh waking it, and its share of a row the search for that share.
_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ROW = 100_000, 64


class Moments(NamedTuple):
    """Tables of groups by features. The first four are views of one array."""

    mean: Array
    var: Array
    n_nonzero: Array
    total: Array
    # Groups by patterns: their numbers of cells. And patterns by features: whether they measured them.
    cells: Array
    patterns: Array
    is_finite: bool

    def n_measured(self, group: int) -> Array:
        """Return the number of the group's cells that measured each feature."""
        return _n_measured(self.cells[group], self.patterns)


def _n_measured(cells: Array, patterns: Array) -> Array:
    return np.asarray(cells[cells > 0].astype(np.float64) @ patterns[cells > 0])


@dataclass(frozen=True)
class _LabeledRows:
    rows: HostRows
    groups: Array
    patterns: Array
    # The rows that have the matrix, group by group, so that a group's moments stay in the CPU cache.
    order: Array


class _LabelStage(Stage):
    """Brings a batch to the host, and finds its cells' groups and patterns."""

    def __init__(self, over: Pass, coverage: CellCoverage, groups: Groups | None, name: str) -> None:
        self._over, self._coverage, self._groups, self.name = over, coverage, groups, name

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> _LabeledRows:
        over, coverage = self._over, self._coverage
        rows = host_rows(batch, over.key, self.name, resources, is_checked=over.schema.is_complete)
        groups = patterns = np.zeros(len(rows), np.int64)
        if self._groups is not None and (positions := over.positions(info)) is not None:
            groups = self._groups.at_positions(positions).astype(np.int64)
        elif self._groups is not None:
            groups = self._groups.of_rows(source_rows(over, batch, info, len(rows))).astype(np.int64)
        if not coverage.is_complete:
            patterns = coverage.patterns_of(source_rows(over, batch, info, len(rows)))
            # Our sparse stages leave zeros as they are, but dense ones and users' code need not.
            if coverage.patterns.shape[1] == rows.width and (rows.is_dense or not over.schema.is_complete):
                rows = rows.masked(coverage.patterns, patterns)
        order = np.argsort(groups, kind="stable")
        return _LabeledRows(rows, groups, patterns, order[patterns[order] >= 0])


class _AddStage(Stage):
    """Holds the running moments. It takes their width from the first batch, since a map may change it."""

    needs_order = True

    def __init__(self, n_groups: int, n_patterns: int, caps: Array | None, name: str) -> None:
        self.cells = np.zeros((n_groups, n_patterns), np.int64)
        self.moments: Array | None = None
        self._caps, self.name = np.empty((0, 0)) if caps is None else caps, name

    def __call__(self, batch: _LabeledRows, info: BatchInfo, resources: Resources) -> range:
        rows, order = batch.rows, batch.order
        if self.moments is None:
            self.moments = np.zeros((len(self.cells), rows.width, 4))
        moments = self.moments
        if rows.width != moments.shape[1]:
            raise ValueError(
                f"This batch has {rows.width} features, and earlier ones had {moments.shape[1]}."
            )

        def add(part: slice) -> None:
            sums.add_moments(*rows.arguments, order, batch.groups, part.start, part.stop, self._caps, moments)

        least = max(_FEWEST_VALUES_IN_PART, _FEWEST_VALUES_IN_ROW * len(rows))
        resources.split(add, rows.width, len(rows.data) // least)
        np.add.at(self.cells, (batch.groups[order], batch.patterns[order]), 1)
        return range(len(rows))


def find_moments(
    over: Pass, groups: Groups | None, name: str, *, before: tuple[Stage, ...] = (), caps: Array | None = None
) -> Moments:
    """Run the pass, for the method `name`. `before` are further stages, and `caps` limit the values."""
    coverage = CellCoverage(over)
    adding = _AddStage(1 if groups is None else len(groups), len(coverage.patterns), caps, name)
    for _ in over.run((*before, _LabelStage(over, coverage, groups, name), adding), name):
        pass
    table, cells, matrix = adding.moments, adding.cells, over.schema.matrices.get(over.key)
    if table is None:
        table = np.zeros((len(cells), 0 if matrix is None else matrix.width, 4))
    patterns = coverage.patterns
    if patterns.shape[1] != table.shape[1]:
        patterns = np.ones((len(patterns), table.shape[1]), bool)
    integers = table.view(np.int64)
    spoiled = sum(
        sums.finish_moments(table[group], integers[group], _n_measured(cells[group], patterns))
        for group in range(len(table))
    )
    mean, var, total = (table[..., place] for place in (sums.MEAN, sums.VARIANCE, sums.TOTAL))
    return Moments(mean, var, integers[..., sums.COUNT], total, cells, patterns, not spoiled)
