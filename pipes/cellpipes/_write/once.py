"""Run a pipe once over each of its cells, and tell which cell each row of a batch is."""

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from cellpipes._engine.stage import BatchInfo, EpochSpec, Stage
from cellpipes._feeds.feeds import PlannedFeed
from cellpipes._feeds.selection import SelectionFeed
from cellpipes._obs.results import find_places
from cellpipes._partners.reading import without_others
from cellpipes._plan.batching import Batching
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from cellpipes._plan.profile import Access, choose_stored_window
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import DescribedStage, Schema, value_at
from cellpipes._stages.user import MapStage
from cellpipes._statistics.passes import batching_of, in_stored_order, pass_bar, stages_for
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import feed_of, flatten, run_alone, schema_of
from cellpipes._types import Array, Rows
from cellpipes._values.csr import CSR
from cellpipes._values.tensors import as_array


@dataclass(frozen=True)
class Placed:
    """A batch, and where its rows belong."""

    # The public method that runs the pipe, and whether no user's code has had a hand in the batch.
    method: str
    is_ours: bool
    batch: Any
    n_rows: int
    # The positions of its cells, and the row of the batch that has each. None stands for all, in order.
    positions: Rows
    rows: Rows | None

    def matrix(self, key: str) -> Any:
        """Return the cells' rows on the host: an array, or a scipy CSR matrix that is a copy."""
        values = self._values(key)
        if values.ndim > 2 or values.dtype.kind not in "biuf":
            raise TypeError(
                f"The batch's {key!r} must be a matrix of numbers, but holds {values.dtype} in the shape "
                f"{values.shape}. Flatten each cell's values in a .map(), or name labels in obs=."
            )
        return values[:, None] if values.ndim == 1 else values

    def column(self, key: str) -> Array:
        values = self._values(key)
        if values.shape[1:] not in ((), (1,)) or scipy.sparse.issparse(values):
            raise ValueError(
                f"obs= needs one value for each cell, and {key!r} is a matrix. Name it in obsm=."
            )
        return np.array(values.reshape(-1))

    def _values(self, key: str) -> Any:
        values = given = value_at(self.batch, key, self.method)
        if scipy.sparse.issparse(values) or (
            isinstance(values, torch.Tensor) and values.layout != torch.strided
        ):
            values = CSR(values)
        if isinstance(values, CSR):
            values = values.to_scipy()
            if not self.is_ours:  # A user's code may have put any columns in it.
                values.check_format()
                values.sum_duplicates()
        elif (values := as_array(values)).dtype == np.float16:  # scipy and scanpy take no half floats.
            values = values.astype(np.float32)
        elif values.dtype.kind == "U":  # As text, a missing value would be the label "nan".
            values = np.array(given, object)
        if values.shape[:1] != (self.n_rows,):
            raise ValueError(
                f".{self.method}() needs one row for each of a batch's {self.n_rows} cells, but {key!r} has "
                f"the shape {values.shape}. A .map() may not drop or repeat cells: use .subset()."
            )
        return values if self.rows is None else values[self.rows]


class _NoteIndex(DescribedStage):
    """Keeps each batch's latest index, since a function may drop it after another has reordered the cells."""

    name, needs_order = "index", True

    def __init__(self) -> None:
        self.by_step: dict[int, Array] = {}

    def schema_after(self, schema: Schema) -> Schema:
        return schema

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        if isinstance(batch, Mapping) and "index" in batch:
            self.by_step[info.key.step] = as_array(batch["index"]).copy()
        return batch


class EachCellOnce:
    """The pipe's stages, seed, batch size and groups, with none of its order. No rank waits for another."""

    def __init__(self, pipe: IterDataPipe[Any], method: str) -> None:
        feed, self._method = feed_of(pipe), method
        self.stages: Sequence[Stage] = flatten(pipe)[1]
        if not isinstance(feed, SelectionFeed):
            raise TypeError(
                f".{method}() takes each cell once, and this pipe has a third-party stage or source, which "
                "decides its batches. Leave that stage out, or place the outputs with cells.collect()."
            )
        self._schema = schema_of(pipe)
        self.selection = cells = feed.selection
        if not len(cells):
            raise ValueError(f"There are no cells, so .{method}() has no batch to take its results from.")
        batching, rows = replace(batching_of(feed), drop_last=False, min_size=1), cells.rows
        if rows is not None and not batching.set_size and any(isinstance(s, MapStage) for s in self.stages):
            batching = _with_copies_apart(batching, rows)
        # The given position of each cell, if they are visited in stored order so as to decode it only once.
        self._given: Rows | None = None
        if cells.read_profile().access is not Access.BY_ROW:
            self._given, cells, batching = in_stored_order(cells, batching)
        self.is_in_order = self._given is None and batching.groups is None
        seed = feed.plan.order.seed if feed.plan else 0
        order = Order(seed=seed, window=choose_stored_window(cells.read_profile()))
        self._feed = PlannedFeed(cells, Plan(len(cells), order, batching))

    def batches(self, keys: Collection[str]) -> Generator[Placed, None, None]:
        """Yield batches that have at least these keys."""
        feed, own, noted, schema = self._feed, self.stages, _NoteIndex(), self._schema
        # If a key is unknown, the error lists those of a whole batch.
        if schema.is_complete and all(key in schema.matrices or key in schema.other_keys for key in keys):
            needed, own = stages_for(keys, own)
            feed = feed.over(without_others(feed.selection, needed))
        stages: list[Stage] = []
        for stage in own:
            stages += [stage, noted] if isinstance(stage, MapStage) and feed.schema.has_index else [stage]
        planned = (
            (positions, window.repeats[at] if window.repeats else None)
            for window in feed.plan.epoch(0, 1).windows(0)
            for at, positions in enumerate(window.batches)
        )
        with (
            pass_bar(self._method, len(self.selection)) as bar,
            closing(run_alone(feed, stages, EpochSpec(0))) as made,  # type: ignore[type-var]
        ):
            for (batch, info, _), (positions, fillers) in zip(made, planned, strict=True):
                real = np.arange(len(positions)) if fillers is None else np.flatnonzero(~fillers)
                n_rows, rows = self._find_rows(positions, real, noted.by_step.pop(info.key.step, None))
                given = positions[real] if self._given is None else self._given[positions[real]]
                yield Placed(self._method, schema.is_complete, batch, n_rows, given, rows)
                bar.update(len(real))

    def _find_rows(self, positions: Rows, real: Rows, index: Array | None) -> tuple[int, Rows | None]:
        """Return a batch's length and the rows of its cells. `real` are those that were read as no filler."""
        read = self._feed.selection.rows_at(positions)
        if index is None or np.array_equal(index, read):
            return len(read), None if len(real) == len(read) else real
        is_part = index.ndim == 1 and index.dtype.kind in "iu" and find_places(read, index) is not None
        if not is_part or (rows := find_places(index, read[real])) is None:
            raise ValueError(
                f".{self._method}() needs each cell once, but a .map() has dropped, repeated or changed "
                f"entries of 'index': a batch of {len(read)} cells has one of the shape {index.shape}. "
                "Choose the cells with .subset() before .batch()."
            )
        if len(np.unique(read)) < len(np.unique(positions)):
            raise ValueError(
                "A .map() has reordered a batch that holds copies of one cell, which its 'index' cannot tell "
                "apart. Keep the cells in their order."
            )
        return len(index), rows


def _with_copies_apart(batching: Batching, rows: Array) -> Batching:
    """Keep the copies of a cell in different batches, so that the index tells them apart in any order."""
    if (rows[1:] > rows[:-1]).all() or not (
        copy := pd.Series(rows).groupby(rows).cumcount().to_numpy()
    ).any():
        return batching
    groups = copy if batching.groups is None else copy * len(batching.group_names) + batching.groups
    distinct, groups = np.unique(groups, return_inverse=True)
    return replace(batching, groups=groups, group_names=tuple(map(str, distinct)))
