"""Parse the entries of a Matrix Market file, a block of whole lines at a time.

`scipy.io.mmread` is about four times as fast as `numpy.loadtxt`, but it checks little. It reads the integer
7e+01 as 7, ignores the rest of a line, and crashes the process on a NUL byte or an unfinished last line.
So it gets only blocks that are spelled in the usual way, and numpy gets the others.
"""

import inspect
import io
import re
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.io import mmread

from cellpipes._matrix.checks import check_whole
from cellpipes._types import Array

# The type of the values, by the field that the first line of the file names.
DTYPES: dict[str, type[np.number]] = {
    "integer": np.int64,
    "unsigned-integer": np.uint64,
    "real": np.float64,
    "pattern": np.float64,
}
_REAL_LINES = re.compile(rb"(?:\d++ \d++ -?+\d++(?:\.\d++)?+(?:[eE][+-]?+\d++)?+\n)*+")
# scipy 1.15 added this argument, and has announced that its default will change.
_AS_ARRAY = {"spmatrix": False} if "spmatrix" in inspect.signature(mmread).parameters else {}


def parse_sparse(text: bytes, field: str, shape: tuple[int, int], name: str) -> tuple[Array, Array, Array]:
    """Return the rows and columns, counted from 0, and the values."""
    if field != "pattern" and (n_lines := _count_usual_lines(text, field)):
        header = f"%%MatrixMarket matrix coordinate {field} general\n{shape[0]} {shape[1]} {n_lines}\n"
        # scipy's errors count lines from the start of the block. The checks that follow explain better.
        with suppress(ValueError, OverflowError):
            # Its threads end before it returns, so a later fork finds none.
            matrix = mmread(io.BytesIO(header.encode() + text), **_AS_ARRAY)
            return matrix.row, matrix.col, matrix.data
    columns = [("row", np.int64), ("column", np.int64), ("value", DTYPES[field])]
    table = _load_table(text, np.dtype(columns[:2] if field == "pattern" else columns), name)
    values = np.ones(len(table)) if field == "pattern" else table["value"].copy()
    return table["row"] - 1, table["column"] - 1, values


def parse_dense(text: bytes, field: str, name: str) -> Array:
    """Return the values of lines that hold one each."""
    return _load_table(text, np.dtype([("value", DTYPES[field])]), name)["value"]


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
