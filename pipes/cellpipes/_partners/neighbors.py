"""`Batches.neighbors`: from what users pass as a graph to one whose columns are the cells' positions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._cache.matrices import FileCache
from cellpipes._cache.place import cache_matrices
from cellpipes._catalog.pairing import open_graph
from cellpipes._feeds.selection import Selection
from cellpipes._imports import scipy
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import ColumnMapped, is_identity, move_columns
from cellpipes._obs.choosing import positive
from cellpipes._partners.draws import FromGraph
from cellpipes._partners.reading import Partners, add_partners, alone, is_chunked, source_of, warn_if_slow
from cellpipes._runtime.machine import format_bytes, require_batch_fits
from cellpipes._torch.nodes import StageNode
from cellpipes._types import Array

# Models take up to some hundreds.
_MOST_NEIGHBORS = 1 << 16


def neighbors(pipe: IterDataPipe[Any], graph: object, k: int, prefix: str) -> StageNode:
    source, k = source_of(pipe, "neighbors", prefix), positive(k, "k")
    cells = alone(source.selection)
    _check_k(k, cells, source.batch_size or 1)
    matrix, rows = _open(graph, cells)
    description = (
        f"neighbors({repr(graph) if isinstance(graph, str) else 'a matrix'}, {k}, prefix={prefix!r})"
    )
    if cells.cached_where is not None and is_chunked(matrix):
        # The user has asked for a cache of these cells, and their graph joins it.
        folder, distinct = _cache_folder(cells), None if rows is None else np.unique(rows).astype(np.int64)
        matrix = cache = cache_matrices({"graph": matrix}, distinct, folder, None)["graph"]
        description += f", with {format_bytes(cache.packed_bytes)} of graph cached in {folder or 'memory'}"
    warn_if_slow([*cells.reader.matrices.values(), matrix], "the cells, which keeps their graph there too")
    return add_partners(pipe, source, Partners(prefix, cells, FromGraph(matrix, rows, k), description))


def _check_k(k: int, cells: Selection, batch_size: int) -> None:
    if k > _MOST_NEIGHBORS:
        raise ValueError(f"k must be at most {_MOST_NEIGHBORS:,}, not {k:,}. Each cell gets k rows.")
    require_batch_fits(
        batch_size * k * cells.schema.row_bytes(),
        f"{k:,} neighbours of each of {batch_size:,} cells",
        "Choose a smaller k or a smaller batch.",
    )


def _open(graph: object, cells: Selection) -> tuple[RowReader, Array | None]:
    """Return the graph, and each position's row in it unless that is the position."""
    assert cells.catalog is not None
    if isinstance(graph, str):
        return open_graph(cells.catalog.graphs, graph, _positions(cells), len(cells)), cells.rows
    if not scipy.sparse.issparse(graph):
        raise TypeError(
            f'The graph must be a path such as "obsp/connectivities", or a scipy sparse matrix of cells by '
            f"cells, not {type(graph).__name__}."
        )
    from cellpipes._formats.anndata.matrices import as_matrix  # It imports anndata, which files do not need.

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
    for matrix in cells.reader.matrices.values():
        while isinstance(matrix, ColumnMapped):  # Each select adds one.
            matrix = matrix.base
        if isinstance(matrix, FileCache):
            return Path(matrix.file.name).parent
    return None
