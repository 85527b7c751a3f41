"""An experiment's tables and matrices, and the soma_joinids that join them, which may have gaps."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cellpipes._formats.contract import Matrix
from cellpipes._formats.soma.store import Store
from cellpipes._formats.tables import ALL_ROWS, Table, nullable_series
from cellpipes._imports import LazyModule, pd, scipy
from cellpipes._types import Array, Rows

JOINID = "soma_joinid"
# Where tiledbsoma.io notes the column that was an AnnData's index, if that had a name.
_INDEX_NOTE = "soma_dataframe_original_index_name"
# Where the ids cover less of their span, TileDB is asked for them one by one.
_LEAST_SHARE_OF_SLICE = 1 / 16
# The size of a row is judged from a few runs of cells, since an atlas's datasets differ in depth.
_SAMPLED_RUNS, _SAMPLED_RUN_CELLS = 4, 64
# SOMA stores embeddings as coordinates too. One that is wider than this is taken to be truly sparse.
_WIDEST_EMBEDDING = 4096

# Ascending and distinct. A range stands for ids with no gaps, which then take no memory.
JoinIds: TypeAlias = range | Array

if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = LazyModule("pyarrow")


class SomaTable(Table):
    """The rows with these ids, or all, in order of id. `unnamed_index` is "obs_id" or "var_id"."""

    def __init__(self, store: Store, frame: Any, unnamed_index: str, ids: Array | None = None) -> None:
        self._array = store.array(frame)
        self._is_keyed_by_id = tuple(frame.index_column_names) == (JOINID,)
        self._tile_rows = int(frame.schema_config_options().capacity)
        self.ids = self._all_ids(frame) if ids is None else _as_joinids(ids, frame.uri)
        self.n_rows = len(self.ids)
        stored, noted = frame.schema.names, json.loads(frame.metadata.get(_INDEX_NOTE, "null"))
        self.index_name = noted if noted in stored else None
        # The Census names its genes in feature_id, and its cells by number alone.
        self._index = next(name for name in (noted, unnamed_index, "feature_id", JOINID) if name in stored)
        is_only_index = self._index in (noted, unnamed_index)
        self.columns = [name for name in stored if name != self._index or not is_only_index]
        # By column, where that is known. Most schemas allow nulls everywhere, so only the values tell.
        self._has_nulls = {field.name: False for field in frame.schema if not field.nullable}

    def _all_ids(self, frame: Any) -> JoinIds:
        if self._is_keyed_by_id:
            ((first, last),) = frame.non_empty_domain()
            if frame.count == last - first + 1:
                return range(first, last + 1)
        return _as_joinids(frame.read(column_names=[JOINID]).concat()[JOINID].to_numpy(), frame.uri)

    def names(self, rows: slice = ALL_ROWS) -> pa.ChunkedArray:
        return self._read(self._index, rows).cast(pa.large_string()).fill_null("")

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        values = self._read(name, rows)
        is_exact = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        return nullable_series(values) if is_exact and self._is_nullable(name, values) else values.to_pandas()

    def _is_nullable(self, name: str, some: pa.ChunkedArray) -> bool:
        """Return whether the column has a null in any row, so that all of its slices get one type."""
        if some.null_count or len(some) == self.n_rows:
            self._has_nulls[name] = bool(some.null_count)
        elif name not in self._has_nulls:
            self._has_nulls[name] = any(piece.null_count for _, piece in self._pieces(name, self.ids))
        return self._has_nulls[name]

    def chunk_rows(self) -> int:
        return self._tile_rows

    def _read(self, name: str, rows: slice) -> pa.ChunkedArray:
        if name == JOINID:
            return pa.chunked_array([_take_ids(self.ids, rows)])
        ids, pieces, places = self.ids[rows], [], []
        if not self.n_rows:
            with self._array.opened() as frame:
                return pa.chunked_array([], frame.schema.field(name).type)
        if not len(ids):  # Only a read gives the categories.
            return self._read(name, slice(1))[:0]
        for found, piece in self._pieces(name, ids):
            places.append(found)
            pieces += piece.chunks
        place = np.concatenate(places)
        order = None if (place[1:] > place[:-1]).all() else place.argsort()
        if not np.array_equal(place if order is None else place[order], np.arange(len(ids))):
            raise ValueError(f"{self._array.uri} does not have one row for each soma_joinid.")
        values = pa.chunked_array(pieces)
        return values if order is None else values.take(order)

    def _pieces(self, name: str, ids: JoinIds) -> Iterator[tuple[Array, pa.ChunkedArray]]:
        """Yield positions in `ids` with their values, in TileDB's order."""
        with self._array.opened() as frame:
            for table in frame.read(column_names=[JOINID, name], **self._covering(ids)):
                if pa.types.is_dictionary(table[name].type) and not all(map(_has_labels, table[name].chunks)):
                    raise ValueError(
                        f"The column {name!r} of {self._array.uri} has codes with no category, or whose "
                        "category is NaN. tiledbsoma can lose the categories of a table that is written "
                        "through the handle that created it. Write the column again, or drop it."
                    )
                found = positions(ids, table[JOINID].to_numpy())
                yield found[found >= 0], table[name].filter(found >= 0)

    def _covering(self, ids: JoinIds) -> dict[str, Any]:
        """Return the arguments of a read that gives these rows, and perhaps others."""
        if not self._is_keyed_by_id:
            return {"value_filter": f"{JOINID} >= {ids[0]} and {JOINID} <= {ids[-1]}"}
        is_thin = len(ids) < _LEAST_SHARE_OF_SLICE * _span(ids)
        return {"coords": [np.asarray(ids, np.int64) if is_thin else _bounds(ids)]}


def _has_labels(values: pa.DictionaryArray) -> bool:
    codes, labels = values.indices.drop_null().to_numpy(), values.dictionary
    are_known = not len(codes) or 0 <= codes.min() <= codes.max() < len(labels)
    return bool(are_known and not labels.is_null(nan_is_null=True).true_count)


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
        self.row_groups = _count_by_tile(cells, self._tile[0])
        # A checkpoint knows the cells and features by their names, but a cache folder does not.
        self.revision = self._array.writes
        self.version = self.revision and f"{self.revision} {_digest(cells)} {_digest(features)}"


def _digest(ids: JoinIds) -> str:
    return repr(ids) if isinstance(ids, range) else hashlib.sha256(ids.data).hexdigest()


class _Dense(_SomaMatrix):
    is_sparse = False

    def read(self, rows: Rows) -> Array:
        out = np.empty((len(rows), self.shape[1]), self.dtype)
        if not out.size:
            return out
        ids, features = _take_ids(self._cells, rows), _take_ids(self._features, ALL_ROWS)
        # A dense array gives only rectangles, so each tile's rows are one read.
        cuts = np.flatnonzero(np.diff(ids // self._tile[0])) + 1
        for start, stop in pairwise([0, *cuts, len(ids)]):
            own = ids[start:stop]
            with self._array.opened() as array:
                values = array.read((_bounds(own), _bounds(features))).to_numpy()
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
        runs = self._read_runs(_take_ids(self._cells, rows)) if shape[1] else []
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
        with self._array.opened() as array:
            for table in array.read((ids if _has_gaps(ids) else _bounds(ids),)).tables():
                cells, features, values = (
                    table[name].to_numpy() for name in ("soma_dim_0", "soma_dim_1", "soma_data")
                )
                columns = positions(self._features, features).astype(np.int32, copy=False)
                if columns.min(initial=0) < 0:
                    kept = np.flatnonzero(columns >= 0)
                    cells, columns, values = cells[kept], columns[kept], values[kept]
                if len(cells):
                    starts = np.append(0, np.flatnonzero(cells[1:] != cells[:-1]) + 1)
                    lengths = np.diff(starts, append=len(cells))
                    runs.append((ids.searchsorted(cells[starts]), lengths, columns, values))
        return runs


def _as_joinids(values: Array, name: str) -> JoinIds:
    ids = values if (values[1:] > values[:-1]).all() else np.sort(values)
    if (repeats := ids[1:] == ids[:-1]).any():
        raise ValueError(f"{name} repeats the soma_joinid {ids[repeats.argmax()]}, which must be unique.")
    if not len(ids) or not _has_gaps(ids):
        return range(ids[0], ids[-1] + 1) if len(ids) else range(0)
    return ids.astype(np.int32 if ids[-1] < 1 << 31 else np.int64)


def _has_gaps(ids: JoinIds) -> bool:
    return _span(ids) > len(ids)


def _span(ids: JoinIds) -> int:
    return int(ids[-1]) - int(ids[0]) + 1


def _bounds(ids: JoinIds) -> slice:
    """Return the slice that covers the ids. SOMA's slices include their end."""
    return slice(int(ids[0]), int(ids[-1]))


def _take_ids(ids: JoinIds, rows: Rows | slice) -> Array:
    if not isinstance(ids, range):
        return ids[rows].astype(np.int64)
    return ids.start + (np.arange(*rows.indices(len(ids))) if isinstance(rows, slice) else rows)


def _count_by_tile(ids: JoinIds, tile: int) -> Rows:
    """Return the number of ids in each tile that has any."""
    if isinstance(ids, range):
        starts = np.arange(tile - ids.start % tile, len(ids), tile)
    else:
        starts = np.flatnonzero(np.diff(ids // np.int64(tile))) + 1
    return np.diff([0, *starts, len(ids)])


def positions(ids: JoinIds, found: Array) -> Array:
    """Return the position in `ids` of each of `found`, or -1. There is at least one id."""
    first, size = int(ids[0]), _span(ids)
    if not _has_gaps(ids):
        places = found - first if first else found
        is_inside = not len(places) or (places.min() >= 0 and places.max() < size)
        return places if is_inside else np.where((places >= 0) & (places < size), places, -1)
    assert not isinstance(ids, range)
    if size <= 4 * len(found):  # A table is then worth filling. Its two ends stand for all that is outside.
        table = np.full(size + 2, -1, np.int32)
        table[ids - first + 1] = np.arange(len(ids))
        return table.take(found - (first - 1), mode="clip")
    places = np.minimum(ids.searchsorted(found), len(ids) - 1)
    return np.where(ids[places] == found, places, -1)
