"""`Batches.neighbors`: from what users pass as a graph to one whose columns are the cells' positions."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._api.cell_arguments import positive
from cellpipes._api.partners import add_partners, device_of, is_chunked, ready_to_draw, source_of
from cellpipes._cache.matrices import FileCache
from cellpipes._cache.place import cache_matrices
from cellpipes._catalog.graphs import open_graph
from cellpipes._datapipes.nodes import StageNode
from cellpipes._feeds.paired import Partners, alone
from cellpipes._feeds.selection import Selection
from cellpipes._imports import scipy
from cellpipes._matrix.matrix import Matrix
from cellpipes._matrix.views import is_identity, move_columns
from cellpipes._runtime.sizes import format_bytes
from cellpipes._stages.partner_draws import FromGraph
from cellpipes._types import Array

# A compressed graph of up to this size is decoded once, into memory. That is 2 million cells with 15 edges.
_SMALL_GRAPH_BYTES = 256 << 20


def neighbors(pipe: IterDataPipe[Any], graph: object, k: int, prefix: str) -> StageNode:
    source, k = source_of(pipe, "neighbors", prefix), positive(k, "k")
    cells = alone(source.selection)
    matrix, rows = _open(graph, cells)
    draw = FromGraph(_ready_to_read(matrix, rows, cells), rows, k)
    ready = ready_to_draw(cells, device_of(cells))
    # If that has cached the cells, their own rows come from the cache too.
    source = source.over(replace(source.selection, source=ready.source, cached_where=ready.cached_where))
    description = (
        f"neighbors({repr(graph) if isinstance(graph, str) else 'a matrix'}, {k}, prefix={prefix!r})"
    )
    return add_partners(pipe, source, Partners(prefix, ready, draw, description))


def _open(graph: object, cells: Selection) -> tuple[Matrix, Array | None]:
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


def _ready_to_read(graph: Matrix, rows: Array | None, cells: Selection) -> Matrix:
    """Cache a compressed graph: in the cells' cache folder, or else in memory if it is small."""
    if not is_chunked([graph]):
        return graph
    matrices = [getattr(each, "base", each) for each in cells.reader.matrices.values()]  # Under a select.
    files = [each.file.name for each in matrices if isinstance(each, FileCache)]
    folder = Path(files[0]).parent if files else None
    if folder is None and (size := len(cells) * graph.read_profile.row_bytes) > _SMALL_GRAPH_BYTES:
        warnings.warn(
            f"{graph.name} takes {format_bytes(size)} in compressed, remote or many files, so scattered rows "
            'are slow. Call .cache("folder") on the cells, and the graph is kept there too.',
            stacklevel=4,
        )
        return graph
    distinct = None if rows is None else np.unique(rows).astype(np.int64)
    return cache_matrices({"graph": graph}, distinct, folder, None)["graph"]
