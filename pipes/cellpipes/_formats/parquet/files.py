"""One parquet file: what its footer says, and its bytes as pyarrow takes them."""

import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellpipes._io.file import File
from cellpipes._io.location import Location

T = TypeVar("T")
U = TypeVar("U")

# Remote files that are asked at once. Their threads mostly wait.
_CONCURRENT_FILES = 32
# A large row group is read in pieces of this size, which is also the usual size of a page.
_BUFFER_BYTES = 1 << 20
# Parsed footers take about 300 KB each, so those of a whole atlas would take a gigabyte.
_KEPT_FOOTERS = 128


def map_files(work: Callable[[T], U], items: Sequence[T], *, is_remote: bool) -> list[U]:
    if not is_remote or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(_CONCURRENT_FILES) as threads:
        return list(threads.map(work, items))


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


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1
