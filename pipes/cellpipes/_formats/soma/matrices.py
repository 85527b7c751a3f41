"""The layers of X, and obsm."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from cellpipes._formats.contract import Matrix
from cellpipes._formats.soma import joinids
from cellpipes._formats.soma.joinids import JoinIds
from cellpipes._formats.soma.store import Store
from cellpipes._imports import scipy
from cellpipes._types import Array, Rows

# The size of a row is judged from a few runs of cells, since an atlas's datasets differ in depth.
_SAMPLED_RUNS, _SAMPLED_RUN_CELLS = 4, 64
# SOMA stores embeddings as coordinates too. One that is wider than this is taken to be truly sparse.
_WIDEST_EMBEDDING = 4096


def open_matrix(store: Store, uri: str, cells: JoinIds, features: JoinIds | None) -> Matrix:
    """Open the rows and columns with these ids. An obsm array has no `features`."""
    array = store.open(uri)
    if getattr(array, "ndim", None) != 2:
        raise ValueError(f"{uri} is not a matrix of cells by features.")
    is_embedding = features is None
    if features is None:
        # An array from before tiledbsoma 1.15 claims the largest shape that it could grow to.
        has_shape = array.tiledbsoma_has_upgraded_shape or not array.is_sparse
        features = range(array.shape[1] if has_shape else array.non_empty_domain()[1][1] + 1)
    for ids, size, kind in zip((cells, features), array.shape, ("cell", "feature"), strict=True):
        if len(ids) and ids[-1] >= size:
            raise ValueError(f"{uri} has the shape {array.shape}, but a {kind}'s soma_joinid is {ids[-1]}.")
    if not array.is_sparse:
        return _Dense(store, array, cells, features)
    matrix = _Coordinates(store, array, cells, features)
    matrix.is_sparse = not is_embedding or len(features) > _WIDEST_EMBEDDING
    return matrix


class _SomaMatrix(Matrix):
    def __init__(self, store: Store, array: Any, cells: JoinIds, features: JoinIds) -> None:
        self._array, self._cells, self._features = store.array(array), cells, features
        self.shape = len(cells), len(features)
        self.dtype = np.dtype(array.schema.field("soma_data").type.to_pandas_dtype())
        options = array.schema_config_options()
        dimensions = json.loads(options.dims)
        self._tile = [int(dimensions[f"soma_dim_{i}"]["tile"]) for i in range(2)]
        self._capacity = int(options.capacity)
        filters = json.loads(options.attrs).get("soma_data", {}).get("filters", [])
        self.compression = filters[-1]["name"].lower() if filters else None
        self.chunk_rows = min(self._tile[0], len(cells))
        self.row_groups = joinids.count_by_tile(cells, self._tile[0])
        # A checkpoint knows the cells and features by their names, but a cache folder does not.
        self.revision = self._array.state.writes
        self.version = self.revision and f"{self.revision} {_digest(cells)} {_digest(features)}"


def _digest(ids: JoinIds) -> str:
    return repr(ids) if isinstance(ids, range) else hashlib.sha256(ids.data).hexdigest()


class _Dense(_SomaMatrix):
    is_sparse = False

    def read(self, rows: Rows) -> Array:
        out = np.empty((len(rows), self.shape[1]), self.dtype)
        if not out.size:
            return out
        ids, features = joinids.take(self._cells, rows), joinids.take(self._features, slice(None))
        # A dense array gives only rectangles, so each tile's rows are one read.
        cuts = np.flatnonzero(np.diff(ids // self._tile[0])) + 1
        for start, stop in pairwise([0, *cuts, len(ids)]):
            own = ids[start:stop]
            with self._array.opened() as array:
                values = array.read((joinids.bounds(own), joinids.bounds(features))).to_numpy()
            out[start:stop] = values[own - own[0]].take(features - features[0], 1)
        return out


class _Coordinates(_SomaMatrix):
    layout = "coo"

    def __init__(self, store: Store, array: Any, cells: JoinIds, features: JoinIds) -> None:
        super().__init__(store, array, cells, features)
        if not all(self.shape):
            return
        starts = np.linspace(0, max(0, len(cells) - _SAMPLED_RUN_CELLS), _SAMPLED_RUNS).astype(np.int64)
        sampled = np.unique(np.minimum(starts[:, None] + np.arange(_SAMPLED_RUN_CELLS), len(cells) - 1))
        per_cell = self._read_sparse(sampled).nnz / len(sampled)
        self.stored_values = round(per_cell * len(cells))
        # TileDB sorts values by tile, and compresses them in pieces of `capacity`. A piece holds one tile's
        # features for a run of cells. That run is decoded whole, and is often shorter than the tile.
        per_tile = per_cell * min(1.0, self._tile[1] / len(features))
        self.chunk_rows = max(1.0, min(self.chunk_rows, self._capacity / max(per_tile, 1e-9)))

    def read(self, rows: Rows) -> Array | scipy.sparse.csr_array:
        found = self._read_sparse(rows)
        return found if self.is_sparse else found.toarray()

    def _read_sparse(self, rows: Rows) -> scipy.sparse.csr_array:
        shape = len(rows), self.shape[1]
        runs = self._read_runs(joinids.take(self._cells, rows)) if shape[1] else []
        if not runs:
            return scipy.sparse.csr_array(shape, dtype=self.dtype)
        owners, lengths, columns, values = (np.concatenate(part) for part in zip(*runs, strict=True))
        # Moving whole runs into place takes a third of the time of scipy's conversion from coordinates.
        index_type = np.int32 if len(values) < 1 << 31 else np.int64
        by_run = (values, columns, np.append(0, lengths.cumsum()).astype(index_type))
        order = owners.argsort(kind="stable")
        moved = scipy.sparse.csr_array(by_run, shape=(len(owners), shape[1]))[order]
        indptr = moved.indptr[owners[order].searchsorted(np.arange(len(rows) + 1))]
        return scipy.sparse.csr_array((moved.data, moved.indices, indptr), shape=shape)

    def _read_runs(self, ids: Array) -> list[tuple[Array, Array, Array, Array]]:
        """Return each run of one cell's values: its row and length, and then all columns and values.

        TileDB is ten times slower if it has to sort them by cell.
        """
        runs = []
        for table in self._tables(ids):
            cells, features, values = (
                table[name].to_numpy() for name in ("soma_dim_0", "soma_dim_1", "soma_data")
            )
            columns = joinids.positions(self._features, features).astype(np.int32, copy=False)
            if columns.min(initial=0) < 0:
                kept = np.flatnonzero(columns >= 0)
                cells, columns, values = cells[kept], columns[kept], values[kept]
            if len(cells):
                starts = np.append(0, np.flatnonzero(cells[1:] != cells[:-1]) + 1)
                lengths = np.diff(starts, append=len(cells))
                runs.append((ids.searchsorted(cells[starts]), lengths, columns, values))
        return runs

    def _tables(self, ids: Array) -> Iterator[Any]:
        with self._array.opened() as array:
            yield from array.read((ids if joinids.has_gaps(ids) else joinids.bounds(ids),)).tables()
