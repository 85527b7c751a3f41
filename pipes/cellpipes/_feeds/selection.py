"""Some rows of a source, with the columns that were assigned to them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from keyword import iskeyword
from typing import Any

import numpy as np

from cellpipes._catalog.catalog import Catalog
from cellpipes._catalog.encoding import Column, number_pairs, without_unused
from cellpipes._catalog.obs_columns import ObsValues, ascending
from cellpipes._compile.compile import compile_reader
from cellpipes._engine.stage import Stage
from cellpipes._imports import pd
from cellpipes._io.local import release_files
from cellpipes._io.urls import is_url
from cellpipes._plan.profile import ReadProfile, side_by_side
from cellpipes._plan.seeds import digest, position_dtype
from cellpipes._stages.readers import CellReader, DatasetReader, Reader
from cellpipes._stages.schema import DescribedFeed, Schema, schema_of_catalog
from cellpipes._types import Array, Rows
from cellpipes._values.tensors import as_array


@dataclass(frozen=True, eq=False)
class Selection:
    """A position is a place in this selection; a row is a place in the source."""

    source: Catalog | DatasetReader
    n_rows: int
    # The row at each position, or None for all rows in order.
    rows: Array | None = None
    # By position: as the user gave them, and as batches hold them.
    assigned: Mapping[str, tuple[pd.Series, Column]] = field(default_factory=dict)
    # Such as "in memory", if the matrices are cached.
    cached_where: str | None = None
    # How the source was read before that. A cache takes over its checkpoints.
    uncached_profile: ReadProfile | None = None
    # After a `Batches.cache` that dropped features: the cells with all of them, as checkpoints know them.
    before_narrowing: Selection | None = None
    # After `Batches.apply`: the recipe's labels. A model's codes have those even where the column is absent.
    saved_labels: Mapping[str, pd.Index] = field(default_factory=dict)
    # After `subset` or `split`: the assigned columns that are known for every row of the source. `assign`
    # numbers a function's labels from all rows, so that all parts agree.
    source_columns: Mapping[str, pd.Series] = field(default_factory=dict)
    is_split: bool = False

    def __len__(self) -> int:
        return self.n_rows if self.rows is None else len(self.rows)

    @property
    def catalog(self) -> Catalog | None:
        return self.source if isinstance(self.source, Catalog) else None

    @property
    def is_remote(self) -> bool:
        pairings = self.catalog.pairings if self.catalog else ()
        return any(is_url(path) for each in pairings for path in each.paths)

    @functools.cached_property
    def reader(self) -> Reader:
        if not isinstance(self.source, Catalog):
            return self.source
        return CellReader(self.source, {key: column for key, (_, column) in self.assigned.items()})

    @property
    def schema(self) -> Schema:
        return schema_of_catalog(self.catalog, self.assigned) if self.catalog else Schema()

    @property
    def columns(self) -> dict[str, Column]:
        """The columns in the batches. The values of assigned ones go by position, and the others by row."""
        columns = dict(self.catalog.columns) if self.catalog else {}
        return columns | {key: column for key, (_, column) in self.assigned.items()}

    @property
    def categories(self) -> dict[str, pd.Index]:
        """For each coded column in the batches, the label of each code."""
        coded = {key: each.categories for key, each in self.columns.items() if each.categories is not None}
        return {**self.saved_labels, **coded}

    @functools.cached_property
    def fetch_stages(self) -> Sequence[Stage]:
        """The stages that read a batch and do nothing else to it."""
        return compile_reader(self.reader)

    def with_all_features(self) -> Selection:
        return self if self.before_narrowing is None else self.before_narrowing

    def rows_at(self, positions: Rows) -> Rows:
        return positions if self.rows is None else self.rows[positions].astype(np.int64)

    def pick(self, by_row: Any) -> Any:
        """Return the selection's part of an array, index or table that covers the source."""
        return by_row if self.rows is None else by_row.take(self.rows)

    def measured_row(self) -> dict[str, Array]:
        """Return for each matrix the row of `measured` that holds at each position."""
        catalog, rows = self.catalog, self.rows_at(np.arange(len(self)))
        return {key: own.runs.at(rows) for key, own in catalog.measured_rows.items()} if catalog else {}

    def present(self) -> dict[str, Array]:
        """Return for each matrix whether the cell at each position has it."""
        if self.catalog is None:
            return {}
        masks = self.catalog.present
        return {
            key: np.array(self.pick(masks[key])) if key in masks else np.ones(len(self), bool)
            for key in self.catalog.matrices
        }

    def take(self, positions: Rows) -> Selection:
        assigned = {
            key: (
                series.take(positions).reset_index(drop=True),
                replace(column, values=column.values[positions]),
            )
            for key, (series, column) in self.assigned.items()
        }
        return replace(
            self, rows=self.rows_at(positions).astype(position_dtype(self.n_rows)), assigned=assigned
        )

    def part(self, positions: Rows, *, of_split: bool = False) -> Selection:
        """Do as `take`, for a user's subset or one part of a split."""
        columns = self.source_columns
        if self.rows is None:
            columns = {key: series for key, (series, _) in self.assigned.items()}
        return replace(self.take(positions), source_columns=columns, is_split=of_split or self.is_split)

    def positions_of(self, rows: Array) -> Rows:
        """Return the first position of each row, and raise if one has none."""
        is_known = (rows >= 0) & (rows < self.n_rows) & bool(len(self))
        positions = rows
        if self.rows is not None and len(self):
            ordered, order = self._sorted_rows
            # In the rows' own type, or numpy would copy them all to search.
            places = ordered.searchsorted(rows.astype(ordered.dtype)).clip(max=len(self) - 1)
            is_known &= ordered[places] == rows
            positions = places if order is None else order[places]
        if not is_known.all():
            raise ValueError(
                f"{np.count_nonzero(~is_known)} entries of the index, such as {rows[~is_known][0]}, are not "
                "among these cells. Use the cells that the batch came from."
            )
        return np.array(positions, np.int64)

    @functools.cached_property
    def _sorted_rows(self) -> tuple[Array, Array | None]:
        """The rows in ascending order, and their positions if those are in another."""
        assert self.rows is not None
        if (self.rows[:-1] <= self.rows[1:]).all():
            return self.rows, None
        order = np.argsort(self.rows, kind="stable").astype(position_dtype(len(self)))
        return self.rows[order], order

    @property
    def _ascending(self) -> tuple[Array | None, Array | None]:
        """The rows as a catalog reads them, and each position's place among those if that is not its own."""
        return (None, None) if self.rows is None else ascending(self.rows)

    def barcodes(self) -> pd.Index:
        if self.catalog is None:
            return self.pick(pd.RangeIndex(self.n_rows))
        rows, places = self._ascending
        barcodes = self.catalog.barcodes(rows)
        return barcodes if places is None else barcodes.take(places)

    def barcode_slices(self) -> Iterator[pd.Index]:
        """Yield `barcodes()` in pieces, which are small if the rows ascend."""
        rows, places = self._ascending
        if self.catalog is None or places is not None:
            yield self.barcodes()
        else:
            yield from (pd.Index(names, dtype=object) for names in self.catalog.barcode_slices(rows))

    def barcode_at(self, position: int) -> object:
        return replace(self, rows=self.rows_at(np.array([position]))).barcodes().tolist()[0]

    def has_barcodes(self, index: pd.Index) -> bool:
        """Return whether `index` equals `barcodes()`, without holding those."""
        start = 0
        return len(index) == len(self) and all(
            index[start : (start := start + len(own))].equals(own) for own in self.barcode_slices()
        )

    def obs(self) -> pd.DataFrame:
        if self.catalog is None:
            frame = pd.DataFrame(index=self.barcodes())
        else:
            rows, places = self._ascending
            frame = self.catalog.obs(rows)
            frame = (frame if places is None else frame.take(places)).copy()
        for key, (series, _) in self.assigned.items():
            frame[key] = series.array
        return frame

    def series(self, name: str) -> pd.Series:
        """Return any column by position, reading it if need be."""
        return self.values(name).as_stored().rename(name)

    def values(self, name: str) -> ObsValues:
        """Do as `series`, with a stored column's strings as codes."""
        if name in self.assigned:
            return ObsValues(self.assigned[name][0])
        if self.catalog is None:
            raise KeyError(f"There is no column {name!r}, only {list(self.assigned)}. Add it with .assign().")
        rows, places = self._ascending
        values = self.catalog.obs_values(name, rows, code_text=True)
        return values if places is None else values.take(places)

    def groups(self, names: str | Sequence[str]) -> tuple[Array, tuple[str, ...]]:
        """Number the labels, or their combinations, that occur. Missing values are a group of their own."""
        is_values = isinstance(names, pd.Series | np.ndarray) and len(names) == len(self) > 1
        if is_values or isinstance(names, pd.DataFrame):
            raise TypeError(
                "Groups are given by a column's name, not by a value for each cell. "
                'Write cells.assign(group=values), and then pass "group".'
            )
        columns = [self.values(name).series for name in ([names] if isinstance(names, str) else names)]
        if not columns:
            raise ValueError("Name at least one column to group by.")
        codes, labels = _factorize(columns[0])
        for column in columns[1:]:
            more_codes, more = _factorize(column)
            codes, pairs = number_pairs(codes, more_codes, len(more))
            labels = [f"{labels[pair // len(more)]}, {more[pair % len(more)]}" for pair in pairs.tolist()]
        return codes.astype(np.int16 if len(labels) < 1 << 15 else np.int32, copy=False), tuple(labels)

    def require_labels(self, names: str | Sequence[str], option: str, among: Array | None = None) -> None:
        """Refuse cells that have no label, or the code -1, in one of these columns. `among` masks cells."""
        for name in [names] if isinstance(names, str) else names:
            lacking = self.values(name).series.isna().to_numpy()
            query = f"{name if name.isidentifier() and not iskeyword(name) else f'`{name}`'}.notna()"
            remedy = f"cells.subset({query!r})"
            if name in self.categories and self.catalog and self.catalog.drops_unknown:
                own = self.assigned.get(name)
                lacking = (own[1].values if own else self.pick(self.catalog.columns[name].values)) < 0
                remedy = f"cells.subset(cells.obs[{name!r}].isin(cells.categories[{name!r}]))"
            if count := np.count_nonzero(lacking if among is None else lacking & among):
                raise ValueError(
                    f"{count} of the {len(self)} cells have no label in {name!r}, so they belong to no group "
                    f"of {option}. Leave them out with {remedy}, or give them a label with .assign()."
                )

    def read_profile(self) -> ReadProfile:
        """Return how these cells are read, over all their own matrices."""
        profile = self._source_profile().of_rows(self.rows)
        return profile.as_cached() if self.cached_where else profile

    def profile_before_cache(self) -> ReadProfile:
        return self.uncached_profile or self._source_profile()

    def _source_profile(self) -> ReadProfile:
        matrices = self.catalog.matrices.values() if self.catalog else ()
        return side_by_side([matrix.read_profile for matrix in matrices], self.n_rows)

    def identity(self) -> dict[str, Any]:
        is_whole = self.rows is None or (len(self) == self.n_rows and (np.diff(self.rows) == 1).all())
        catalog = self.with_all_features().catalog
        return {
            **(catalog.fingerprint() if catalog else {}),
            "cells": len(self),
            "rows": "all" if self.rows is None or is_whole else f"{digest(self.rows)} of {self.n_rows}",
        }


def _factorize(column: pd.Series) -> tuple[Array, list[str]]:
    categorical = without_unused(column.astype("category").array)
    codes, labels = categorical.codes, [repr(label) for label in categorical.categories.tolist()]
    if (codes < 0).any():
        return np.where(codes < 0, len(labels), codes), [*labels, "(missing)"]
    return codes, labels


def as_positions(values: Any, count: int) -> Rows:
    """Convert positions, or a mask, to a new array of positions below `count`."""
    if isinstance(values, range) and values and not (0 <= values[0] < count and 0 <= values[-1] < count):
        raise IndexError(f"The positions of {values} are out of range for {count} cells.")
    array = as_array(values)
    if array.ndim != 1:
        raise ValueError(f"Expected a flat list of positions or a mask, but got the shape {array.shape}.")
    if array.dtype == object and all(isinstance(value, bool | np.bool_) for value in array):
        array = array.astype(bool) if len(array) else array
    if array.dtype == bool:
        if len(array) != count:
            raise ValueError(f"The mask has {len(array)} entries for {count} cells.")
        return np.flatnonzero(array)
    if len(array) and array.dtype.kind not in "iu":
        raise TypeError(
            f"Positions must be integers, and a mask bools with none missing, but got {array.dtype} values "
            f"such as {array[:1].tolist()[0]!r}. To choose by barcode, pass cells.obs.index.isin(barcodes)."
        )
    if len(array) and not 0 <= array.min() <= array.max() < count:
        wrong = array[(array < 0) | (array >= count)][0]
        raise IndexError(f"Position {wrong} is out of range for {count} cells.")
    return array.astype(np.int64)


class SelectionFeed(DescribedFeed):
    """A feed over some rows of a catalog or a dataset."""

    reader: Reader

    def __init__(self, selection: Selection, batch_size: int | None) -> None:
        self.selection = selection
        self.reader = selection.reader
        self.schema = selection.schema
        self.batch_size = batch_size
        self.n_rows = selection.n_rows

    def categories(self) -> Mapping[str, pd.Index]:
        return self.selection.categories

    def release(self) -> None:
        release_files()
