"""Matrix Market text files."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedIOBase
from typing import NamedTuple

import numpy as np

from cellpipes._errors import reading
from cellpipes._formats.dataset import Description
from cellpipes._formats.mtx.entries import DTYPES, parse_dense, parse_sparse
from cellpipes._io.location import Location
from cellpipes._matrix import checks, convert
from cellpipes._matrix.matrix import RowReader

# The factor by which an entry appears across the diagonal.
_MIRRORS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}
# A binary file may have no line ends, and must not be read whole in search of one.
_LONGEST_LINE = 1 << 20
# About the shortest line, so that a block rarely has more entries than were asked for.
_LINE_BYTES = 8
# An entry as parsed: a row, a column and a value.
_ENTRY_BYTES = 24
_SAMPLED_ENTRIES = 4096


class _Banner(NamedTuple):
    shape: tuple[int, int]
    lines: int
    field: str
    mirror: int
    is_dense: bool
    compression: str | None


@contextmanager
def _opened(location: Location) -> Iterator[tuple[BufferedIOBase, _Banner]]:
    """Open the text, and read up to its first entry."""
    with reading(location.name), location.open_decompressed() as stream:
        compression = "gzip" if isinstance(stream, gzip.GzipFile) else None
        try:
            yield stream, _read_banner(stream, location.name, compression)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{location.name} is truncated or corrupt: {error}") from error


def _read_banner(stream: BufferedIOBase, name: str, compression: str | None) -> _Banner:
    words = stream.readline(_LONGEST_LINE).decode("utf-8-sig", errors="replace").lower().split()
    if len(words) != 5 or words[0].lstrip("%") != "matrixmarket" or words[1] != "matrix":
        raise ValueError(
            f"{name} is not a Matrix Market file: it does not start with `%%MatrixMarket matrix`."
        )
    _, _, form, field, symmetry = words
    field = "real" if field == "double" else field
    is_dense = (form, symmetry) == ("array", "general") and field != "pattern"
    if field not in DTYPES or symmetry not in _MIRRORS or not (is_dense or form == "coordinate"):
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
    # Entries may repeat, so a small matrix can have more of them than places.
    if lines > max(1 << 20, 2 * shape[0] * shape[1]):
        raise ValueError(f"{name} claims an absurd size: {lines:,} entries in a matrix of shape {shape}.")
    return _Banner(shape, lines, field, _MIRRORS[symmetry], is_dense, compression)


def _blocks(location: Location, transpose: bool, size: int) -> Iterator[convert.Block]:
    """Yield about `size` entries at a time, so that a file larger than memory can be converted."""
    with _opened(location) as (stream, banner):
        seen = 0
        while text := stream.read(size * _LINE_BYTES) + stream.readline():
            if banner.is_dense:
                values = parse_dense(text, banner.field, location.name)
                columns, rows = np.divmod(np.arange(seen, seen + len(values)), max(1, banner.shape[0]))
            else:
                rows, columns, values = parse_sparse(text, banner.field, banner.shape, location.name)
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


def _entries(location: Location, transpose: bool) -> convert.Entries:
    with _opened(location) as (_, banner):
        return convert.Entries(
            name=location.name,
            origin=location.name,
            shape=banner.shape[::-1] if transpose else banner.shape,
            dtype=np.dtype(DTYPES[banner.field]),
            count=banner.lines * (2 if banner.mirror else 1),
            blocks=lambda: _blocks(location, transpose, convert.BLOCK),
            encoding="mtx",
            compression=banner.compression,
        )


def stored_shape(location: Location) -> tuple[int, int]:
    """Return the rows and columns that the file declares."""
    with _opened(location) as (_, banner):
        return banner.shape


def is_by_cell_ranger(location: Location) -> bool:
    with location.open_decompressed() as stream:
        return b"%metadata_json" in stream.read(512)


def read_mtx(location: Location, *, transpose: bool) -> RowReader:
    """Convert a Matrix Market file, gzipped or not. Cell Ranger's are features by cells: transpose them."""
    entries = _entries(Location(location), transpose)
    # Parsing is slow, so keep the entries between the two passes where there is room for both copies.
    if entries.converted_bytes + _ENTRY_BYTES * entries.count <= convert.convert_limit():
        parsed = list(entries.blocks())
        entries = replace(entries, blocks=lambda: parsed)
    return convert.to_rows(entries)


def describe_mtx(location: Location, *, transpose: bool) -> Description:
    """Return a description of what `read_mtx` would return, from the first lines alone."""
    entries = _entries(Location(location), transpose)
    sample = next(
        (values for _, _, values in _blocks(Location(location), transpose, _SAMPLED_ENTRIES)),
        np.empty(0, entries.dtype),
    )
    return Description(entries.shape, entries.dtype, "mtx", entries.compression, entries.count, sample)
