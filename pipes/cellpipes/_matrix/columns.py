"""The one map from columns to columns. It moves, drops, repeats and sums them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from cellpipes._kernels.remap import BAD_COLUMN, SPARE, TOO_LARGE, count_spread, remap_spans, sum_dense
from cellpipes._matrix.matrix import RowSpans, index_dtype, refuse_columns
from cellpipes._types import Allocate, Array, Rows


class ColumnMap:
    """Adds each column's values to any number of `width` new columns.

    Column `c` goes to `targets[c]`, or nowhere if that is -1. Only a map in which some column has several
    targets has `bounds`, and column `c` then goes to all of `targets[bounds[c] : bounds[c + 1]]`.
    """

    def __init__(self, targets: Array, width: int, bounds: Array | None = None) -> None:
        self.targets, self.width, self.bounds = targets.astype(index_dtype(width), copy=False), width, bounds
        self.n_sources = len(targets) if bounds is None else len(bounds) - 1
        used = np.sort(self.targets[self.targets >= 0])
        # The most columns that are added up in one.
        self.most_summed = 1
        if (used[1:] == used[:-1]).any():
            self.most_summed = int(np.unique(used, return_counts=True)[1].max())

    @classmethod
    def of_pairs(cls, sources: Array, targets: Array, n_sources: int, width: int) -> ColumnMap:
        """Add each of `sources` to its entry of `targets`. A pair that is listed twice counts twice."""
        counts = np.bincount(sources, minlength=n_sources)
        if counts.max(initial=0) > 1:
            bounds = np.append(0, counts.cumsum()).astype(index_dtype(len(sources)))
            return cls(targets[np.lexsort((targets, sources))], width, bounds)
        by_source = np.full(n_sources, -1, index_dtype(width))
        by_source[sources] = targets
        return cls(by_source, width)

    @classmethod
    def taking(cls, sources: Array, n_sources: int) -> ColumnMap:
        """Make column `j` the column `sources[j]`, or zeros where that is -1."""
        targets = np.flatnonzero(sources >= 0)
        return cls.of_pairs(sources[targets], targets, n_sources, len(sources))

    def pairs(self) -> tuple[Array, Array]:
        """Return the source and the target of each pair, by ascending source."""
        if self.bounds is not None:
            return np.repeat(np.arange(self.n_sources), np.diff(self.bounds)), self.targets
        sources = np.flatnonzero(self.targets >= 0)
        return sources, self.targets[sources]

    def numbers(self) -> Array:
        """Return numbers that, with the two widths, tell this map from any other."""
        return self.targets if self.bounds is None else np.concatenate([self.bounds, self.targets])

    def then(self, later: ColumnMap) -> ColumnMap:
        """Return the map that does what these two do in turn."""
        if self.bounds is None and later.bounds is None:
            return ColumnMap(np.append(later.targets, np.int32(-1))[self.targets], later.width)
        (sources, between), (starts, targets) = self.pairs(), later.pairs()
        own, theirs = pairs_in_ranges(*np.searchsorted(starts, [between, between + 1]))
        return ColumnMap.of_pairs(sources[own], targets[theirs], self.n_sources, later.width)

    def reached_from(self, masks: Array) -> Array:
        """Return for each mask over the old columns the new ones that any of its columns goes to."""
        (sources, targets), reached = self.pairs(), np.zeros((len(masks), self.width), bool)
        for mask, row in zip(masks, reached, strict=True):
            row[targets[mask[sources]]] = True
        return reached

    @property
    def growth(self) -> float:
        """About how many entries one entry becomes, at most."""
        return 1.0 if self.bounds is None else max(len(self.targets) / self.n_sources, 1.0)

    def dtype_for(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Return a type that holds the sums of such values. Those of 64 bits are checked as they are made."""
        if self.most_summed == 1 or stored.kind == "f" or stored.itemsize == 8:
            return stored
        return np.dtype(np.int32 if self.most_summed << 8 * stored.itemsize < 1 << 31 else np.int64)

    def apply(
        self, rows: RowSpans | Array, dtype: np.dtype[Any], name: str, allocate: Allocate
    ) -> RowSpans | Array:
        """Return the rows with their new columns, in `dtype`. `name` is for errors."""
        if not isinstance(rows, RowSpans):
            return self._apply_dense(rows, allocate((len(rows), self.width), dtype), name)
        if self.bounds is None:
            size = int((rows.ends - rows.starts).sum())
        else:
            size = count_spread(*rows[:3], self.bounds) + SPARE
        indices, data = allocate((size,), index_dtype(self.width)), allocate((size,), dtype)
        bounds = np.zeros(len(rows.starts) + 1, np.int64)
        self.write(rows, bounds, indices, data, name)
        return RowSpans(bounds[:-1], bounds[1:], indices[: bounds[-1]], data[: bounds[-1]], owned=True)

    def write(self, rows: RowSpans, bounds: Rows, indices: Array, data: Array, name: str) -> None:
        """Write the new rows from `bounds[0]` on, and put their ends in `bounds[1:]`."""
        (targets, column_of), summing = self._for_kernel, None
        if column_of is not None:
            marks, sums = np.zeros(-(-len(column_of) // 64), np.uint64), np.zeros(len(column_of), data.dtype)
            summing = column_of, marks, sums, self._limit(rows.data.dtype, data.dtype)
        fault = remap_spans(rows[:4], targets, self.bounds, summing, bounds, indices, data)
        if fault == BAD_COLUMN:
            refuse_columns(rows, self.n_sources, name)
        if fault == TOO_LARGE:
            raise self._overflow(name)

    def _apply_dense(self, rows: Array, out: Array, name: str) -> Array:
        if self.most_summed == 1:
            if rows.size:
                np.take(rows.astype(out.dtype, copy=False), self._origins, axis=1, out=out, mode="clip")
            out[:, self._origins < 0] = 0
            return out
        (sources, targets), limit = self._dense_pairs, self._limit(rows.dtype, out.dtype)
        if limit and np.abs(rows[:, sources], dtype=np.float64).max(initial=0) >= limit:
            raise self._overflow(name)
        sum_dense(rows, sources, targets, out)
        return out

    def _limit(self, stored: np.dtype[Any], summed: np.dtype[Any]) -> float:
        """Return the size from which a value's sums might not fit, or 0 if all do."""
        return 2.0**63 / self.most_summed if stored.itemsize == 8 and summed.kind != "f" else 0.0

    def _overflow(self, name: str) -> OverflowError:
        return OverflowError(
            f"{name} holds integers so large that a sum of {self.most_summed} features may not fit in 64 "
            "bits. Store the matrix as floats."
        )

    @cached_property
    def _for_kernel(self) -> tuple[Array, Array | None]:
        """The targets as the kernel reads them, and the column of each slot if there are sums.

        Only columns that get a value have a slot, so that a map onto a genome's tiles takes little room.
        """
        targets, column_of = self.targets, None
        if self.most_summed > 1:
            column_of = np.unique(targets[targets >= 0])
            targets = np.where(targets < 0, -1, column_of.searchsorted(targets)).astype(targets.dtype)
        return targets if self.bounds is None else np.pad(targets, (0, SPARE)), column_of

    @cached_property
    def _dense_pairs(self) -> tuple[Array, Array]:
        return self.pairs()

    @cached_property
    def _origins(self) -> Array:
        (sources, targets), origins = self.pairs(), np.full(self.width, -1, index_dtype(self.n_sources))
        origins[targets] = sources
        return origins


def pairs_in_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return `i` and `j` for every `j` in every `range(starts[i], stops[i])`."""
    counts = stops - starts
    members = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.repeat(np.arange(len(starts)), counts), members
