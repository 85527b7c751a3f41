"""`Batches.neighbors`: from what users pass as a graph to one whose columns are the cells' positions."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cellpipes._cache.build import cache_matrices
from cellpipes._cache.matrices import as_cache
from cellpipes._catalog.pairing import open_graph
from cellpipes._feeds.selection import Selection
from cellpipes._imports import scipy
from cellpipes._io.local import release_files
from cellpipes._kernels.gather import OUT_OF_RANGE, check_columns
from cellpipes._kernels.ranking import sort_space
from cellpipes._matrix.matrix import RowReader, RowSpans, nonzero_spans, refuse_columns
from cellpipes._matrix.views import is_identity, move_columns
from cellpipes._obs.choosing import positive
from cellpipes._partners.kernels import draw_columns, hash_edges
from cellpipes._partners.reading import (
    Draw,
    Partners,
    add_partners,
    alone,
    is_chunked,
    source_of,
)
from cellpipes._runtime.machine import format_bytes, require_batch_fits
from cellpipes._stages.readers import slices
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import StageNode
from cellpipes._types import Array, Rows

# Models take up to some hundreds.
_MOST_NEIGHBORS = 1 << 16
# Bounds the memory of one read of a graph, which may be dense.
_GRAPH_SLICE_BYTES = 16 << 20


def neighbors(pipe: IterDataPipe[Any], graph: object, k: int, prefix: str) -> StageNode:
    if isinstance(k, numbers.Integral) and k > _MOST_NEIGHBORS:
        raise ValueError(f"k must be at most {_MOST_NEIGHBORS:,}, not {k:,}. Each cell gets k rows.")
    source, k = source_of(pipe, "neighbors", prefix), positive(k, "k")
    cells = alone(source.selection).with_all_features()
    size, remedy = source.batch_size or 1, "Choose a smaller k or a smaller batch."
    what = f"{k:,} neighbours of each of {size:,} cells"
    require_batch_fits(size * k * cells.schema.row_bytes(), what, remedy)
    draw = _FromGraph(*_open(graph, cells), k)
    if cells.cached_where is not None:  # The user has asked for a cache of these cells.
        draw = draw.cached(_cache_folder(cells))
    shown = repr(graph) if isinstance(graph, str) else "a matrix"
    description = f"neighbors({shown}, {k}, prefix={prefix!r})"
    return add_partners(pipe, source, Partners(prefix, cells, draw, description))


class _FromGraph(Draw):
    """A cell draws `k` of its neighbours, without replacement. The columns of `graph` are positions.

    Its rows are those of the source, of which `rows` has the cells'; or positions too, if that is None.
    """

    def __init__(self, graph: RowReader, rows: Array | None, k: int) -> None:
        super().__init__(k, may_lack=True)
        self._graph, self._rows = graph, rows

    def __call__(self, cells: Rows, seeds: Array, pipe_seed: int) -> Rows:
        drawn = np.empty((len(cells), self.k), np.int64)
        for some in self._slices(len(drawn)):
            spans = self._read(cells[some])
            longest = int((spans.ends - spans.starts).max(initial=0))
            scratch = np.empty(longest, np.int64), sort_space(longest)
            draw_columns(seeds[some], spans[:4], *scratch, drawn[some])
        return drawn.reshape(-1)

    def identity(self) -> str:
        return f"{self.k} of the edges {self._edge_digest}"

    def inputs(self) -> list[RowReader]:
        return [self._graph]

    def cached(self, folder: Path | None) -> _FromGraph:
        if not is_chunked(self._graph):
            return self
        distinct = None if self._rows is None else np.unique(self._rows).astype(np.int64)
        cache = cache_matrices({"graph": self._graph}, distinct, folder, None)["graph"]
        draw = _FromGraph(cache, self._rows, self.k)
        draw.note = f", with {format_bytes(cache.packed_bytes)} of graph cached in {folder or 'memory'}"
        return draw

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


def _open(graph: object, cells: Selection) -> tuple[RowReader, Array | None]:
    """Return the graph, and each position's row in it unless that is the position."""
    assert cells.catalog is not None
    if isinstance(graph, str):
        return open_graph(cells.catalog.pairings, graph, _positions(cells), len(cells)), cells.rows
    if not scipy.sparse.issparse(graph):
        raise TypeError(
            f'The graph must be a path such as "obsp/connectivities", or a scipy sparse matrix of cells by '
            f"cells, not {type(graph).__name__}."
        )
    from cellpipes._formats.anndata.objects import as_matrix  # It imports anndata, which files do not need.

    matrix, n_cells, n_rows = as_matrix(graph, "The graph"), len(cells), cells.n_rows
    if n_cells == n_rows and cells.rows is not None and not is_identity(cells.rows, n_rows):
        raise ValueError(
            "These cells are as many as the source's, in another order, so it is unclear which of the two "
            "the graph follows. Leave them in stored order, or keep the graph in obsp."
        )
    if matrix.shape == (n_cells, n_cells):
        return matrix, None
    if matrix.shape == (n_rows, n_rows):
        return move_columns(matrix, _positions(cells), n_cells), cells.rows
    whole = f", or for each of the source's {n_rows}" * (n_rows != n_cells)
    raise ValueError(
        f"The graph has shape {matrix.shape}. It needs a row and a column for each of these {n_cells} "
        f"cells{whole}."
    )


def _positions(cells: Selection) -> Array:
    """Return the position of each of the source's rows: the first if it has several, and -1 if none."""
    if cells.rows is None:
        return np.arange(cells.n_rows, dtype=np.int32)
    positions = np.full(cells.n_rows, -1, np.int32)
    positions[cells.rows[::-1]] = np.arange(len(cells), dtype=np.int32)[::-1]
    return positions


def _cache_folder(cells: Selection) -> Path | None:
    """Return the folder from which the cells are read, if they are cached in one."""
    caches = (as_cache(source) for matrix in cells.reader.matrices.values() for source in matrix.sources())
    return next((cache.folder for cache in caches if cache and cache.folder), None)
