"""Parquet files as pyarrow reads them: one file's footer and bytes, and the columns of several as obs."""

import io
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from cellpipes._formats.tables import ALL_ROWS, Table, nullable_series
from cellpipes._io.file import File
from cellpipes._io.location import Location
from cellpipes._io.many import for_each_file

# A large row group is read in pieces of this size, which is also the usual size of a page.
_BUFFER_BYTES = 1 << 20
# Parsed footers take about 300 KB each, so those of a whole atlas would take a gigabyte.
_KEPT_FOOTERS = 128
# Remote slices of this many rows span enough files and row groups to fetch many at once.
_REMOTE_ROWS = 1 << 18
# Slices are not made longer than this for the sake of large row groups: their strings would take too much.
_MOST_ROWS = 1 << 20


class ParquetFile:
    """A picklable handle on one version of a file. Opening it reads the footer alone."""

    def __init__(self, location: Location) -> None:
        self.file, self.name, self.is_remote = location.file(), location.name, location.is_remote
        footer = _read_footer(self.file)
        # `footer.schema` would make a cycle, and thousands of footers would wait for the garbage collector.
        self.schema: pa.Schema = pq.ParquetSchema(footer).to_arrow_schema()
        self.group_rows = np.array([group.num_rows for group in self._groups()], np.int64)

    def _groups(self, numbers: Sequence[int] | None = None) -> list[pq.RowGroupMetaData]:
        footer = _read_footer(self.file)
        return [footer.row_group(i) for i in (range(footer.num_row_groups) if numbers is None else numbers)]

    def chunks(self, column: str, groups: Sequence[int] | None = None) -> list[pq.ColumnChunkMetaData]:
        """Describe a column of single values, or of lists of them, in each row group."""
        # The footer numbers the leaves of nested columns, and its paths cannot tell a dot in a name.
        leaf = sum(
            _count_leaves(field.type) for field in list(self.schema)[: self.schema.names.index(column)]
        )
        return [group.column(leaf) for group in self._groups(groups)]

    def _open(self, columns: Sequence[str], fetched: Sequence[int]) -> pq.ParquetFile:
        """Open the file, with the columns' bytes in some row groups fetched in one go."""
        chunks = [chunk for column in columns for chunk in self.chunks(column, fetched)]
        ranges = sorted(
            (min(chunk.dictionary_page_offset or self.file.size, chunk.data_page_offset), size)
            for chunk in chunks
            if (size := chunk.total_compressed_size)
        )
        # pyarrow's own threads are left unused: they would call Python, and do not survive a fork.
        return pq.ParquetFile(
            pa.PythonFile(_Stream(self.file, *zip(*ranges, strict=True)), mode="r"),
            metadata=_read_footer(self.file),
            buffer_size=0 if fetched else _BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def read(self, columns: Sequence[str], groups: Sequence[int]) -> pa.Table:
        with _naming(self.file):
            return self._open(columns, groups).read_row_groups(groups, columns, use_threads=False)

    def read_all(self) -> pa.Table:
        with _naming(self.file):
            return pq.ParquetFile(pa.BufferReader(pa.py_buffer(_Stream(self.file).read()))).read()

    def pieces(
        self, columns: Sequence[str], group: int, n_rows: int, *, is_large: bool
    ) -> Iterator[pa.RecordBatch]:
        """Decode a row group `n_rows` at a time. A large one is also fetched only as it is needed."""
        with _naming(self.file):
            file = self._open(columns, [] if is_large else [group])
            yield from file.iter_batches(n_rows, [group], columns, use_threads=False)


class ParquetTable(Table):
    """The columns that hold no lists. One that a file lacks is missing for its cells."""

    def __init__(self, files: Sequence[ParquetFile], barcode: str | None) -> None:
        self._files, self._barcode = files, barcode
        self._edges = np.cumsum([0, *(int(file.group_rows.sum()) for file in files)])
        self.n_rows = int(self._edges[-1])
        # By column: each type that it has, and the first file with that.
        self._kinds: dict[str, dict[pa.DataType, str]] = {}
        for schema, name in {id(file.schema): (file.schema, file.name) for file in files}.values():
            if barcode is not None and barcode not in schema.names:
                raise ValueError(f"{name} has no column {barcode!r} to name the cells, only {schema.names}.")
            for field in schema:
                if not pa.types.is_nested(getattr(field.type, "storage_type", field.type)):
                    self._kinds.setdefault(field.name, {}).setdefault(_plain_type(field.type), name)
        self.columns = [name for name in self._kinds if name != barcode and not name.startswith("__index_")]
        self._has_gaps: dict[str, bool] = {}

    def chunk_rows(self) -> int:
        largest = max(int(file.group_rows.max(initial=1)) for file in self._files)
        return max(min(largest, _MOST_ROWS), _REMOTE_ROWS * any(file.is_remote for file in self._files))

    def names(self, rows: slice = ALL_ROWS) -> ArrayLike:
        if self._barcode is None:
            return [str(row) for row in range(self.n_rows)[rows]]
        names = self._read(self._barcode, rows).cast(pa.large_string())
        if names.null_count:
            row = range(self.n_rows)[rows][names.is_null().index(True).as_py()]
            number = int(self._edges.searchsorted(row, side="right")) - 1
            where = f"Row {row - self._edges[number]} of {self._files[number].name}"
            raise ValueError(f"{where} has no {self._barcode!r}, which names the cells.")
        return pd.arrays.ArrowStringArray(names)  # type: ignore[no-any-return]

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        values = self._read(name, rows)
        if pa.types.is_large_string(values.type):
            return pd.Series(pd.arrays.ArrowStringArray(values))
        is_exact = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        if is_exact and self._is_nullable(name):
            return nullable_series(values)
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
            found = for_each_file(has_gaps, self._files, (file.name for file in self._files))
            self._has_gaps[name] = sum(found) > 0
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
        parts = for_each_file(read_file, numbers, (self._files[number].name for number in numbers))
        return pa.chunked_array([chunk for part in parts for chunk in part], kind)


def entry_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the type of a list's entries, or None for what is not a list."""
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return _plain_type(kind.value_type) if is_list else None


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Return one type for the ways in which Arrow holds the same values."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if pa.types.is_string(kind) or pa.types.is_string_view(kind) else kind


class _Stream(io.RawIOBase):
    """Serves ranges that were fetched together, and reads any other. It holds no descriptor."""

    def __init__(self, file: File, starts: Sequence[int] = (), lengths: Sequence[int] = ()) -> None:
        self._file, self._position = file, 0
        self._starts, self._held = starts, file.read_many(starts, lengths) if starts else []

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> memoryview:
        start, left = self._position, max(self._file.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        self._position += size
        if (number := bisect_right(self._starts, start) - 1) >= 0:
            held = self._held[number][start - self._starts[number] :]
            if size <= len(held):
                return held[:size].data
        return self._file.read_many([start], [size])[0].data


@contextmanager
def _naming(file: File) -> Iterator[None]:
    """Name the file in pyarrow's errors, which it raises for bytes that it cannot decode."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if file.name in str(error) or type(error) not in (pa.ArrowInvalid, OSError):
            raise
        raise ValueError(
            f"{file.name} cannot be read as parquet: {str(error).strip()} "
            "If it is damaged or incomplete, write or download it again."
        ) from error


@lru_cache(maxsize=_KEPT_FOOTERS)
def _read_footer(file: File) -> pq.FileMetaData:
    with _naming(file):
        return pq.ParquetFile(pa.PythonFile(_Stream(file), mode="r")).metadata


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1
