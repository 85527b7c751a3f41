"""Matrix Market text files."""

import gzip
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np

from cellpipes._formats.stored_matrices import Description
from cellpipes._io.location import Location
from cellpipes._matrix import checks, convert
from cellpipes._matrix.matrix import Matrix
from cellpipes._types import Array

_FIELDS = {
    "integer": np.int64,
    "unsigned-integer": np.uint64,
    "real": np.float64,
    "double": np.float64,
    "pattern": np.float64,
}
# The factor by which an entry appears across the diagonal.
_MIRRORS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}
_LONGEST_LINE = 1 << 20
_LINE_BYTES = 8


class _Banner(NamedTuple):
    shape: tuple[int, int]
    lines: int
    field: str
    mirror: int
    is_dense: bool
    compression: str | None


@contextmanager
def _opened(location: Location) -> Iterator[tuple[Any, _Banner]]:
    """Open the text, and read up to its first entry."""
    with ExitStack() as stack, checks.reading(location.name):
        stream: Any = stack.enter_context(location.open())
        zipped = stream.peek(2)[:2] == b"\x1f\x8b"
        if zipped:
            stream = stack.enter_context(BufferedReader(gzip.GzipFile(fileobj=stream)))
        try:
            yield stream, _read_banner(stream, location.name, "gzip" if zipped else None)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{location.name} is truncated or corrupt: {error}") from error


def _read_banner(stream: Any, name: str, compression: str | None) -> _Banner:
    words = stream.readline(_LONGEST_LINE).decode("utf-8-sig", errors="replace").lower().split()
    if len(words) != 5 or words[0].lstrip("%") != "matrixmarket" or words[1] != "matrix":
        raise ValueError(
            f"{name} is not a Matrix Market file: it does not start with `%%MatrixMarket matrix`."
        )
    _, _, form, field, symmetry = words
    is_dense = (form, symmetry) == ("array", "general") and field != "pattern"
    if field not in _FIELDS or symmetry not in _MIRRORS or not (is_dense or form == "coordinate"):
        raise ValueError(
            f"{name} holds a `{form} {field} {symmetry}` matrix. Save it as `coordinate real general`."
        )
    line = b"%"
    while line and (line.isspace() or line.lstrip().startswith(b"%")):
        line = stream.readline(_LONGEST_LINE)
    sizes = [int(word) for word in line.split() if word.isdigit() and len(word) < 40]
    if not len(sizes) == len(line.split()) == (2 if is_dense else 3):
        raise ValueError(
            f"{name} is truncated or corrupt: its sizes should follow the comments, not {line[:80]!r}."
        )
    shape = checks.matrix_shape(sizes[:2], name)
    lines = shape[0] * shape[1] if is_dense else sizes[2]
    if lines > max(1 << 20, 2 * shape[0] * shape[1]):
        raise ValueError(f"{name} claims an absurd size: {lines:,} entries in a matrix of shape {shape}.")
    return _Banner(shape, lines, field, _MIRRORS[symmetry], is_dense, compression)


def _parse(lines: list[bytes], record: np.dtype[Any], name: str) -> Array:
    load = partial(np.loadtxt, lines, comments="%", encoding="latin1", ndmin=1)
    try:
        # Before 2.3, numpy only warns as it cuts 5.5 down to an integer.
        with suppress(ValueError), warnings.catch_warnings(action="error", category=DeprecationWarning):
            return np.asarray(load(dtype=record))
        # Some writers spell whole numbers as 5.0 or 1e+05.
        table: Array = load(dtype=[(field, np.float64) for field in record.names or ()])
        for field in record.names or ():
            if record[field].kind != "f":
                checks.check_whole(table[field], "it")
        return table.astype(record)
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]
        raise ValueError(f"{name} is truncated or corrupt: an entry cannot be read ({cause}).") from error


def _tables(stream: Any, banner: _Banner, name: str, size: int) -> Iterator[Array]:
    """Give the entries in tables of about `size`."""
    fields: list[tuple[str, Any]] = [] if banner.is_dense else [("row", np.int64), ("column", np.int64)]
    if banner.field != "pattern":
        fields.append(("value", _FIELDS[banner.field]))
    while lines := stream.readlines(size * _LINE_BYTES):
        if any(line.partition(b"%")[0].strip() for line in lines):
            yield _parse(lines, np.dtype(fields), name)


def _blocks(location: Location, transpose: bool, size: int) -> Iterator[convert.Block]:
    with _opened(location) as (stream, banner):
        seen = 0
        for table in _tables(stream, banner, location.name, size):
            values = np.ones(len(table)) if banner.field == "pattern" else table["value"].copy()
            if banner.is_dense:
                columns, rows = np.divmod(np.arange(seen, seen + len(table)), max(1, banner.shape[0]))
            else:
                rows, columns = table["row"] - 1, table["column"] - 1
            seen += len(table)
            if seen > banner.lines:
                raise ValueError(
                    f"{location.name} is corrupt: it has more than the {banner.lines:,} entries it declares."
                )
            if transpose:
                rows, columns = columns, rows
            yield rows, columns, values
            if banner.mirror:
                off = rows != columns
                yield columns[off], rows[off], values[off] if banner.mirror > 0 else -values[off]
        if seen < banner.lines:
            raise ValueError(
                f"{location.name} is truncated: it declares {banner.lines:,} entries and has {seen:,}."
            )


def _entries(location: Location, transpose: bool) -> convert.Entries:
    with _opened(location) as (_, banner):
        return convert.Entries(
            name=location.name,
            origin=location.name,
            shape=banner.shape[::-1] if transpose else banner.shape,
            dtype=np.dtype(_FIELDS[banner.field]),
            count=banner.lines * (2 if banner.mirror else 1),
            blocks=lambda: _blocks(location, transpose, convert.BLOCK),
            encoding="mtx",
            compression=banner.compression,
        )


def read_mtx(location: Location, *, transpose: bool) -> Matrix:
    """Convert a Matrix Market file, gzipped or not. Cell Ranger's are features by cells: transpose them."""
    entries = _entries(Location(location), transpose)
    # Parsing is slow, so keep the entries between the two passes where there is room for both copies.
    if entries.converted_bytes + 24 * entries.count <= convert.convert_limit():
        parsed = list(entries.blocks())
        entries = replace(entries, blocks=lambda: parsed)
    return convert.to_rows(entries)


def describe_mtx(location: Location, *, transpose: bool) -> Description:
    """Tell what `read_mtx` would give, from the first lines alone."""
    entries = _entries(Location(location), transpose)
    sample = next(
        (values for _, _, values in _blocks(Location(location), transpose, 4096)), np.empty(0, entries.dtype)
    )
    return Description(entries.shape, entries.dtype, "mtx", entries.compression, entries.count, sample)
