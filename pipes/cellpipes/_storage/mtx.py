"""Matrix Market text files."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cellpipes._storage import checks, convert
from cellpipes._storage.elements import Description
from cellpipes._storage.location import Location
from cellpipes._storage.matrix import Matrix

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


def _tables(stream: Any, banner: _Banner, name: str, size: int) -> Iterator[Any]:
    types = ([] if banner.is_dense else [np.int64] * 2) + [_FIELDS[banner.field]] * (
        banner.field != "pattern"
    )
    try:
        # With no text that counts as missing, a line that lacks a field is an error and not a NaN.
        with pd.read_csv(
            stream,
            sep=r"\s+",
            header=None,
            comment="%",
            dtype=dict(enumerate(types)),
            chunksize=size,
            float_precision="round_trip",
            keep_default_na=False,
            na_values=["nan", "NaN", "NA"],
        ) as tables:
            for table in tables:
                if table.shape[1] != len(types):
                    raise ValueError(f"a line has {table.shape[1]} fields in place of {len(types)}")
                yield table
    except pd.errors.EmptyDataError:
        return
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} is truncated or corrupt: an entry cannot be read ({error}).") from error


def _blocks(location: Location, transpose: bool, size: int) -> Iterator[convert.Block]:
    with _opened(location) as (stream, banner):
        seen = 0
        for table in _tables(stream, banner, location.name, size):
            values = np.ones(len(table)) if banner.field == "pattern" else table.iloc[:, -1].to_numpy()
            if banner.is_dense:
                columns, rows = np.divmod(np.arange(seen, seen + len(table)), max(1, banner.shape[0]))
            else:
                rows, columns = table[0].to_numpy() - 1, table[1].to_numpy() - 1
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
            origin=location.parent.name,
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
