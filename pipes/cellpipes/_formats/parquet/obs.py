"""The other columns of some parquet files, read a slice at a time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from cellpipes._formats.parquet.files import ParquetFile, map_files
from cellpipes._formats.parquet.lists import plain_type
from cellpipes._formats.tables import Table

# Remote slices of this many rows span enough files and row groups to fetch many at once.
_REMOTE_ROWS = 1 << 18
# Slices are not made longer than this for the sake of large row groups: their strings would take too much.
_MOST_ROWS = 1 << 20


class ParquetTable(Table):
    """A column that a file lacks is missing for its cells."""

    def __init__(self, files: Sequence[ParquetFile], barcode: str | None) -> None:
        self._files, self._barcode, self.index_name = files, barcode, None
        self._is_remote = any(file.is_remote for file in files)
        self._edges = np.cumsum([0, *(int(file.group_rows.sum()) for file in files)])
        self.n_rows = int(self._edges[-1])
        # By column: each type that it has, and the first file with that.
        self._kinds: dict[str, dict[pa.DataType, str]] = {}
        for schema, name in {id(file.schema): (file.schema, file.name) for file in files}.values():
            if barcode is not None and barcode not in schema.names:
                raise ValueError(f"{name} has no column {barcode!r} to name the cells, only {schema.names}.")
            for field in schema:
                if not pa.types.is_nested(getattr(field.type, "storage_type", field.type)):
                    self._kinds.setdefault(field.name, {}).setdefault(plain_type(field.type), name)
        self.columns = [name for name in self._kinds if name != barcode and not name.startswith("__index_")]
        self._has_gaps: dict[str, bool] = {}

    def chunk_rows(self) -> int:
        largest = max(int(file.group_rows.max(initial=1)) for file in self._files)
        return max(min(largest, _MOST_ROWS), _REMOTE_ROWS * self._is_remote)

    def names(self, rows: slice = slice(None)) -> ArrayLike:
        if self._barcode is None:
            return [str(row) for row in range(self.n_rows)[rows]]
        names = self._read(self._barcode, rows).cast(pa.large_string())
        if names.null_count:
            row = range(self.n_rows)[rows][names.is_null().index(True).as_py()]
            number = int(self._edges.searchsorted(row, side="right")) - 1
            where = f"Row {row - self._edges[number]} of {self._files[number].name}"
            raise ValueError(f"{where} has no {self._barcode!r}, which names the cells.")
        return pd.arrays.ArrowStringArray(names)  # type: ignore[no-any-return]

    def column(self, name: str, rows: slice = slice(None)) -> pd.Series:
        values = self._read(name, rows)
        if pa.types.is_large_string(values.type):
            return pd.Series(pd.arrays.ArrowStringArray(values))
        is_exact = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        if is_exact and self._is_nullable(name):
            nullable = pd.array(np.empty(0, values.type.to_pandas_dtype())).dtype
            return pd.Series(nullable.__from_arrow__(values))
        return pd.Series(values.to_pandas(use_threads=False).array)

    def _is_nullable(self, name: str) -> bool:
        """Return whether any cell lacks a value. That decides the column's type in every slice."""

        def has_gaps(file: ParquetFile) -> bool:
            if name not in file.schema.names or pa.types.is_null(file.schema.field(name).type):
                return bool(file.group_rows.any())
            notes = [chunk.statistics for chunk in file.chunks(name)]
            if all(note is not None and note.has_null_count for note in notes):
                return any(note.null_count for note in notes)
            return bool(file.read([name], range(len(notes))).column(0).null_count)

        if name not in self._has_gaps:
            self._has_gaps[name] = any(map_files(has_gaps, self._files, is_remote=self._is_remote))
        return self._has_gaps[name]

    def _type_of(self, name: str) -> pa.DataType:
        kinds = self._kinds[name]
        try:
            schemas = [pa.schema([(name, kind)]) for kind in kinds]
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            # As when a writer guessed numbers for one file's labels.
            kind = pa.large_string()
        return pa.large_string() if pa.types.is_null(kind) else kind

    def _read(self, name: str, rows: slice) -> pa.ChunkedArray:
        start, stop, _ = rows.indices(self.n_rows)
        kind = self._type_of(name)

        def read_file(number: int) -> list[pa.Array]:
            file, offset = self._files[number], int(self._edges[number])
            first, last = max(start - offset, 0), min(stop, int(self._edges[number + 1])) - offset
            if name not in file.schema.names or first >= last:
                return [pa.nulls(max(last - first, 0), kind)]
            edges = np.concatenate([[0], file.group_rows.cumsum()])
            groups = range(edges.searchsorted(first, side="right") - 1, edges.searchsorted(last))
            values = file.read([name], groups).column(name)
            if len(values) != edges[groups.stop] - edges[groups.start]:
                raise ValueError(f"{file.name} is damaged: {name!r} has too few rows.")
            return list(values.slice(first - edges[groups.start], last - first).cast(kind).chunks)

        numbers = range(self._edges.searchsorted(start, side="right") - 1, self._edges.searchsorted(stop))
        parts = map_files(read_file, numbers, is_remote=self._is_remote)
        return pa.chunked_array([chunk for part in parts for chunk in part], kind)
