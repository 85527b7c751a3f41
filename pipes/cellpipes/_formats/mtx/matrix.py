"""The text of a Matrix Market file, parsed a block of whole lines at a time.

`scipy.io.mmread` is about four times as fast as `numpy.loadtxt`, but it checks little. It reads the integer
7e+01 as 7, ignores the rest of a line, and crashes the process on a NUL byte or an unfinished last line.
So it gets only blocks that are spelled in the usual way, and numpy gets the others.
"""

import gzip
import inspect
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase
from typing import NamedTuple

import numpy as np
from scipy.io import mmread

from cellpipes._errors import reading
from cellpipes._formats.contract import Description
from cellpipes._io.location import Location
from cellpipes._matrix import checks, convert
from cellpipes._matrix.checks import check_whole
from cellpipes._matrix.matrix import RowReader
from cellpipes._types import Array

# The type of the values, by the field that the first line of the file names.
_DTYPES: dict[str, type[np.number]] = {
    "integer": np.int64,
    "unsigned-integer": np.uint64,
    "real": np.float64,
    "pattern": np.float64,
}
_REAL_LINES = re.compile(rb"(?:\d++ \d++ -?+\d++(?:\.\d++)?+(?:[eE][+-]?+\d++)?+\n)*+")
# scipy 1.15 added this argument, and has announced that its default will change.
_AS_ARRAY = {"spmatrix": False} if "spmatrix" in inspect.signature(mmread).parameters else {}
# The factor by which an entry appears across the diagonal.
_MIRRORS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}
# A binary file may have no line ends, and must not be read whole in search of one.
_LONGEST_LINE = 1 << 20
# About the shortest line, so that a block rarely has more entries than were asked for.
_LINE_BYTES = 8
_SAMPLED_ENTRIES = 4096


class Banner(NamedTuple):
    shape: tuple[int, int]
    lines: int
    field: str
    mirror: int
    is_dense: bool
    compression: str | None
    is_by_cell_ranger: bool


def read_mtx(location: Location, *, transpose: bool) -> RowReader:
    """Convert a Matrix Market file, gzipped or not. Cell Ranger's are features by cells: transpose them."""
    return convert.to_rows(_entries(location, transpose))


def describe_mtx(location: Location, *, transpose: bool) -> Description:
    """Return a description of what `read_mtx` would return, from the first lines alone."""
    entries, blocks = _entries(location, transpose), _blocks(location, transpose, _SAMPLED_ENTRIES)
    sample = next((values for _, _, values in blocks), np.empty(0, entries.dtype))
    return Description(entries.shape, entries.dtype, "mtx", entries.compression, entries.count, sample)


def read_banner(location: Location) -> Banner:
    with _opened(location) as (_, banner):
        return banner


def _entries(location: Location, transpose: bool) -> convert.Entries:
    banner = read_banner(location)
    return convert.Entries(
        name=location.name,
        origin=location.name,
        shape=banner.shape[::-1] if transpose else banner.shape,
        dtype=np.dtype(_DTYPES[banner.field]),
        count=banner.lines * (2 if banner.mirror else 1),
        blocks=lambda: _blocks(location, transpose, convert.BLOCK),
        encoding="mtx",
        compression=banner.compression,
    )


@contextmanager
def _opened(location: Location) -> Iterator[tuple[BufferedIOBase, Banner]]:
    """Open the text, and read up to its first entry."""
    with reading(location.name), location.open_decompressed() as stream:
        try:
            yield stream, _parse_banner(stream, location.name)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{location.name} is truncated or corrupt: {error}") from error


def _parse_banner(stream: BufferedIOBase, name: str) -> Banner:
    words = stream.readline(_LONGEST_LINE).decode("utf-8-sig", errors="replace").lower().split()
    if len(words) != 5 or words[0].lstrip("%") != "matrixmarket" or words[1] != "matrix":
        raise ValueError(
            f"{name} is not a Matrix Market file: it does not start with `%%MatrixMarket matrix`."
        )
    _, _, form, field, symmetry = words
    field = "real" if field in ("double", "float") else field  # STARsolo 2.7.9 writes "float".
    is_dense = (form, symmetry) == ("array", "general") and field != "pattern"
    if field not in _DTYPES or symmetry not in _MIRRORS or not (is_dense or form == "coordinate"):
        raise ValueError(
            f"{name} holds a `{form} {field} {symmetry}` matrix. Save it as `coordinate real general`."
        )
    line, is_by_cell_ranger = b"%", False
    while line and (line.isspace() or line.lstrip().startswith(b"%")):
        is_by_cell_ranger |= line.startswith(b"%metadata_json")
        line = stream.readline(_LONGEST_LINE)
    sizes = [int(word) for word in line.split() if word.isdigit() and len(word) < 40]
    if not len(sizes) == len(line.split()) == (2 if is_dense else 3):
        raise ValueError(
            f"{name} is truncated or corrupt: its sizes should follow the comments, not {line[:80]!r}."
        )
    shape = checks.matrix_shape(sizes[:2], name)
    lines = shape[0] * shape[1] if is_dense else sizes[2]
    # Entries may repeat, so a small matrix can have more of them than places.
    if lines > max(1 << 20, 2 * shape[0] * shape[1]):
        raise ValueError(f"{name} claims an absurd size: {lines:,} entries in a matrix of shape {shape}.")
    compression = "gzip" if isinstance(stream, gzip.GzipFile) else None
    return Banner(shape, lines, field, _MIRRORS[symmetry], is_dense, compression, is_by_cell_ranger)


def _blocks(location: Location, transpose: bool, size: int) -> Iterator[tuple[Array, Array, Array]]:
    """Yield about `size` entries at a time, so that a file larger than memory can be converted."""
    with _opened(location) as (stream, banner):
        seen = 0
        while text := stream.read(size * _LINE_BYTES) + stream.readline():
            if banner.is_dense:
                values = _load_table(text, np.dtype([("value", _DTYPES[banner.field])]), location.name)[
                    "value"
                ]
                columns, rows = np.divmod(np.arange(seen, seen + len(values)), max(1, banner.shape[0]))
            else:
                rows, columns, values = _parse_sparse(text, banner.field, banner.shape, location.name)
            seen += len(values)
            if seen > banner.lines:
                raise ValueError(
                    f"{location.name} is corrupt: it has more than the {banner.lines:,} entries it declares."
                )
            if transpose:
                rows, columns = columns, rows
            if len(values):
                yield rows, columns, values
            if banner.mirror:
                off = rows != columns
                yield columns[off], rows[off], values[off] if banner.mirror > 0 else -values[off]
        if seen < banner.lines:
            raise ValueError(
                f"{location.name} is truncated: it declares {banner.lines:,} entries and has {seen:,}."
            )


def _parse_sparse(text: bytes, field: str, shape: tuple[int, int], name: str) -> tuple[Array, Array, Array]:
    """Return the rows and columns, counted from 0, and the values."""
    if field != "pattern" and (n_lines := _count_usual_lines(text, field)):
        header = f"%%MatrixMarket matrix coordinate {field} general\n{shape[0]} {shape[1]} {n_lines}\n"
        # scipy's errors count lines from the start of the block. The checks that follow explain better.
        with suppress(ValueError, OverflowError):
            # Its threads end before it returns, so a later fork finds none.
            matrix = mmread(io.BytesIO(header.encode() + text), **_AS_ARRAY)
            return matrix.row, matrix.col, matrix.data
    columns = [("row", np.int64), ("column", np.int64), ("value", _DTYPES[field])]
    table = _load_table(text, np.dtype(columns[:2] if field == "pattern" else columns), name)
    values = np.ones(len(table)) if field == "pattern" else table["value"].copy()
    return table["row"] - 1, table["column"] - 1, values


def _count_usual_lines(text: bytes, field: str) -> int:
    """Return the number of lines if each is three plain numbers with single spaces between, and else 0."""
    rest = text.translate(None, b"0123456789")
    n_lines = rest.count(b"\n")
    # This test takes a tenth of the time of the regular expression, and counts pass it.
    has_only_digits = rest == b"  \n" * n_lines and text.endswith(b"\n")
    return n_lines if has_only_digits or (field == "real" and _REAL_LINES.fullmatch(text)) else 0


def _load_table(text: bytes, record: np.dtype[np.void], name: str) -> Array:
    lines = io.BytesIO(text).readlines()
    if not any(line.partition(b"%")[0].strip() for line in lines):
        return np.empty(0, record)
    load = partial(np.loadtxt, lines, comments="%", encoding="latin1", ndmin=1)
    try:
        # Before 2.3, numpy only warns as it cuts 5.5 down to an integer.
        with suppress(ValueError), warnings.catch_warnings(action="error", category=DeprecationWarning):
            return np.asarray(load(dtype=record))
        # Some writers spell whole numbers as 5.0 or 1e+05.
        table: Array = load(dtype=[(field, np.float64) for field in record.names or ()])
        for field in record.names or ():
            if record[field].kind != "f":
                check_whole(table[field], "it")
        return table.astype(record)
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]
        raise ValueError(f"{name} is truncated or corrupt: an entry cannot be read ({cause}).") from error
