"""The ways to choose other cells for the cells of a batch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from cellpipes._engine.stage import BatchKey
from cellpipes._io.local import release_files
from cellpipes._kernels.gather import OUT_OF_RANGE, check_columns
from cellpipes._kernels.ranking import sort_space
from cellpipes._matrix.matrix import RowReader, RowSpans, nonzero_spans, refuse_columns
from cellpipes._partners.kernels import draw_below, draw_columns, hash_edges
from cellpipes._plan.batching import sort_by_group
from cellpipes._plan.seeds import derive_seed, digest, permutation, position_dtype
from cellpipes._stages.readers import slices
from cellpipes._types import Array, Rows

# Bounds the memory of one read of a graph, which may be dense.
_GRAPH_SLICE_BYTES = 16 << 20


class Draw(ABC):
    """Gives `k` positions among the partners for each cell, with -1 where there are fewer."""

    k = 1
    # Whether a batch has a mask of the partners that were found.
    may_lack = False

    @abstractmethod
    def __call__(self, cells: Rows, keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Rows:
        """Draw for these positions of several batches. Each `prefix` has random numbers of its own."""

    @abstractmethod
    def identity(self) -> str:
        """Return what a checkpoint must match, in words that never change."""

    def inputs(self) -> list[RowReader]:
        return []


def _seeds(keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Array:
    """Return each cell's seed: that of its batch, plus its place in that."""
    first = np.array([derive_seed("partners", prefix, *key) for key in keys], np.uint64)
    first -= np.array(bounds[:-1], np.uint64)
    return np.asarray(first.repeat(np.diff(bounds)) + np.arange(bounds[-1], dtype=np.uint64))


class SameCell(Draw):
    """Each cell is its own partner, for a pass that visits each of the partners once."""

    def __init__(self, may_lack: bool) -> None:
        self.may_lack = may_lack

    def __call__(self, cells: Rows, keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Rows:
        return cells

    def identity(self) -> str:
        return "the same cell"


class FromPool(Draw):
    """A cell draws from its pool, `members[starts[pool] : starts[pool] + sizes[pool]]`, with replacement."""

    def __init__(self, pool_of: Array, members: Array, sizes: Array) -> None:
        self._pool_of, self._members, self._sizes = pool_of, members, sizes
        self._starts = np.cumsum(sizes) - sizes

    def __call__(self, cells: Rows, keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Rows:
        pools, places = self._pool_of.take(cells), np.empty(bounds[-1], np.int64)
        draw_below(_seeds(keys, bounds, prefix), self._sizes.take(pools), places)
        return np.asarray(self._members.take(self._starts.take(pools) + places), np.int64)

    def identity(self) -> str:
        return f"pools {' '.join(map(digest, (self._pool_of, self._members, self._sizes)))}"


class FixedFromPool(FromPool):
    """A cell keeps one partner in all epochs. A pool's members are dealt out in turn, in a random order."""

    def __init__(self, pool_of: Array, members: Array, sizes: Array) -> None:
        super().__init__(pool_of, members, sizes)
        cells, counts = sort_by_group(
            np.arange(len(pool_of), dtype=position_dtype(len(pool_of))), pool_of, len(sizes)
        )
        # Each cell's number among those of its pool.
        self._turns = np.empty_like(cells)
        self._turns[cells] = np.arange(len(cells), dtype=cells.dtype) - np.repeat(
            (np.cumsum(counts) - counts).astype(cells.dtype), counts
        )
        # A checkpoint may bring another seed, so the order is found when a batch tells it.
        self._shuffled: tuple[int, Array] | None = None

    def __call__(self, cells: Rows, keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Rows:
        seed, shuffled = keys[0].seed, self._shuffled
        if shuffled is None or shuffled[0] != seed:
            order = permutation(len(self._members), "fixed partners", prefix, seed)
            pools = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)
            shuffled = self._shuffled = seed, self._members[sort_by_group(order, pools, len(self._sizes))[0]]
        pools = self._pool_of.take(cells)
        places = self._turns.take(cells) % self._sizes.take(pools)
        return np.asarray(shuffled[1].take(self._starts.take(pools) + places), np.int64)

    def identity(self) -> str:
        return f"fixed {super().identity()}"


class FromGraph(Draw):
    """A cell draws `k` of its neighbours, without replacement. The columns of `graph` are positions.

    Its rows are those of the source, of which `rows` has the cells'; or positions too, if that is None.
    """

    may_lack = True

    def __init__(self, graph: RowReader, rows: Array | None, k: int) -> None:
        self._graph, self._rows, self.k = graph, rows, k

    def __call__(self, cells: Rows, keys: Sequence[BatchKey], bounds: list[int], prefix: str) -> Rows:
        seeds, drawn = _seeds(keys, bounds, prefix), np.empty((bounds[-1], self.k), np.int64)
        for some in self._slices(len(drawn)):
            spans = self._read(cells[some])
            longest = int((spans.ends - spans.starts).max(initial=0))
            scratch = np.empty(longest, np.int64), sort_space(longest)
            draw_columns(seeds[some], *spans[:4], *scratch, drawn[some])
        return drawn.reshape(-1)

    def identity(self) -> str:
        return f"{self.k} of the edges {self._edge_digest}"

    def inputs(self) -> list[RowReader]:
        return [self._graph]

    @functools.cached_property
    def _edge_digest(self) -> str:
        """It takes one pass over the graph, and does not depend on how that is stored."""
        total, rows = 0, self._rows
        in_stored_order = None if rows is None or (np.diff(rows) > 0).all() else np.argsort(rows)
        for some in self._slices(self._graph.shape[1]):
            positions = np.arange(some.start, some.stop) if in_stored_order is None else in_stored_order[some]
            total += int(hash_edges(positions, *self._read(positions)[:4]))
        release_files()
        return f"{total % (1 << 64):016x}"

    def _slices(self, count: int) -> Iterator[slice]:
        # A row also takes a few numbers of its own, however few its edges.
        length = int(_GRAPH_SLICE_BYTES / (self._graph.read_profile.row_bytes + 64))
        return slices(slice(0, count), max(length, 1))

    def _read(self, positions: Rows) -> RowSpans:
        graph, rows = self._graph, positions if self._rows is None else self._rows[positions].astype(np.int64)
        graph.will_need(rows)
        found = graph.read(rows)
        spans = found if isinstance(found, RowSpans) else nonzero_spans(found)
        if check_columns(*spans[:3], graph.shape[1]) & OUT_OF_RANGE:
            refuse_columns(spans, graph.shape[1], graph.name)
        return spans
