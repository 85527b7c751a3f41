"""obs and var, read a column at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cellpipes._formats.soma import joinids
from cellpipes._formats.soma.joinids import JoinIds
from cellpipes._formats.soma.store import Store
from cellpipes._formats.tables import Table
from cellpipes._imports import pd
from cellpipes._types import Array

if TYPE_CHECKING:
    import pyarrow as pa

JOINID = "soma_joinid"
# Where tiledbsoma.io notes the column that was an AnnData's index, if that had a name.
_INDEX_NOTE = "soma_dataframe_original_index_name"
# Where the ids cover less of their span, TileDB is asked for them one by one.
_LEAST_SHARE_OF_SLICE = 1 / 16


class SomaTable(Table):
    """The rows with these ids, or all, in order of id. `unnamed_index` is "obs_id" or "var_id"."""

    def __init__(self, store: Store, frame: Any, unnamed_index: str, ids: Array | None = None) -> None:
        self._array = store.array(frame)
        self._is_keyed_by_id = tuple(frame.index_column_names) == (JOINID,)
        self._tile_rows = int(frame.schema_config_options().capacity)
        self.ids = self._all_ids(frame) if ids is None else joinids.as_joinids(ids, frame.uri)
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
        return joinids.as_joinids(frame.read(column_names=[JOINID]).concat()[JOINID].to_numpy(), frame.uri)

    def names(self, rows: slice = slice(None)) -> pa.ChunkedArray:
        import pyarrow as pa

        return self._read(self._index, rows).cast(pa.large_string()).fill_null("")

    def column(self, name: str, rows: slice = slice(None)) -> pd.Series:
        import pyarrow as pa

        values = self._read(name, rows)
        is_integer = pa.types.is_integer(values.type)
        if not (is_integer or pa.types.is_boolean(values.type)) or not self._is_nullable(name, values):
            return values.to_pandas()
        if not is_integer:
            return values.to_pandas().astype("boolean")
        # As floats, they could lose digits.
        return pd.Series(pd.arrays.IntegerArray(values.fill_null(0).to_numpy(), values.is_null().to_numpy()))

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
        import pyarrow as pa

        if name == JOINID:
            return pa.chunked_array([joinids.take(self.ids, rows)])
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
                found = joinids.positions(ids, table[JOINID].to_numpy())
                yield found[found >= 0], table[name].filter(found >= 0)

    def _covering(self, ids: JoinIds) -> dict[str, Any]:
        """Return the arguments of a read that gives these rows, and perhaps others."""
        if not self._is_keyed_by_id:
            return {"value_filter": f"{JOINID} >= {ids[0]} and {JOINID} <= {ids[-1]}"}
        is_thin = len(ids) < _LEAST_SHARE_OF_SLICE * joinids.span(ids)
        return {"coords": [np.asarray(ids, np.int64) if is_thin else joinids.bounds(ids)]}
