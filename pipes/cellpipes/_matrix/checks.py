"""What a matrix must satisfy before any of it reaches a kernel."""

from typing import Any

import numpy as np

from cellpipes._runtime.machine import PHYSICAL_MEMORY
from cellpipes._types import Array

# Of one source. Opening and shuffling take memory for each cell, and for each feature that has a name or is
# stored densely. Large atlases and fine tilings of a genome reach about a tenth of these.
MOST_CELLS, MOST_FEATURES = 10**9, 10**8
# Kernels keep column numbers in 32 bits. A sparse array in obsm may have a column for each base of a genome.
_MOST_COLUMNS = 2**32


def value_dtype(stored: np.dtype[Any], name: str) -> np.dtype[Any]:
    """Return the type in which values of the type `stored` are read."""
    kind = getattr(stored, "kind", "O")
    if kind not in "biuf":
        raise TypeError(
            f"{name} holds values of type {stored}, but a matrix must hold real numbers or bools."
        )
    if kind == "f":
        return np.dtype(np.float32 if stored.itemsize <= 4 else np.float64)
    return np.dtype(f"{kind}{stored.itemsize}")


def stored_index_dtype(stored: np.dtype[Any], name: str) -> np.dtype[Any]:
    """Return the type in which positions are read. Some R writers store them as floats."""
    if stored.kind not in "iuf":
        raise TypeError(f"{name} holds values of type {stored}, but must hold integers.")
    return np.dtype(np.int64) if stored.kind == "f" else np.dtype(f"{stored.kind}{stored.itemsize}")


def check_whole(positions: Array, name: str) -> None:
    if positions.dtype.kind == "f" and not np.all(
        (np.abs(positions) <= 2**53) & (positions == np.floor(positions))
    ):
        raise ValueError(f"{name} holds numbers that are not whole, where they must be.")


def check_positions(positions: Array, size: int, axis: str, name: str) -> None:
    check_whole(positions, name)
    if len(positions) and (positions.min() < 0 or positions.max() >= size):
        worst = positions.min() if positions.min() < 0 else positions.max()
        raise ValueError(f"{name} is corrupt: the {axis} index {worst} is out of range for {size} {axis}s.")


def matrix_shape(shape: object, name: str, *, allow_vector: bool = False) -> tuple[int, int]:
    """Check a declared shape. A vector, where allowed, is one column."""
    sizes = np.asarray(shape if shape is not None else ())
    if allow_vector and sizes.shape == (1,):
        sizes = np.array([sizes[0], 1])
    if sizes.shape != (2,) or sizes.dtype.kind not in "iufO":
        raise ValueError(
            f"{name} has the shape {shape}, but a matrix has two dimensions: cells and features."
        )
    if not all(isinstance(n, int | float) and 0 <= n < _MOST_COLUMNS and n % 1 == 0 for n in sizes.tolist()):
        raise ValueError(
            f"{name} claims the absurd shape {tuple(sizes.tolist())}, so it is probably corrupt."
        )
    check_counts(name, cells=int(sizes[0]))
    return int(sizes[0]), int(sizes[1])


def check_counts(name: str, *, cells: int = 0, features: int = 0) -> None:
    """Refuse more cells or features than any real source has, before memory is taken for them."""
    for count, most, kind in ((cells, MOST_CELLS, "cells"), (features, MOST_FEATURES, "features")):
        if count > most:
            raise ValueError(
                f"{name} claims {count:,} {kind}, an absurd number, so it is probably corrupt: the limit is "
                f"{most:,}. Write or download it again. If the number is true, split it into several files."
            )


def check_fits(size: int, what: str, name: str) -> None:
    """Refuse to allocate `size` bytes on the word of a header, if they could never fit."""
    if size > PHYSICAL_MEMORY // 2:
        raise ValueError(
            f"{name} claims an absurd size, so it may be corrupt: {what} would take {size / 2**30:,.1f} GiB, "
            f"and this machine has {PHYSICAL_MEMORY / 2**30:,.1f} GiB."
        )


def check_lengths(
    indptr: tuple[int, ...], indices: tuple[int, ...], data: tuple[int, ...], lines: int, name: str
) -> None:
    """Check the shapes of the arrays of a sparse matrix that has `lines` compressed rows or columns."""
    if indptr != (lines + 1,):
        raise ValueError(
            f"{name} is corrupt: its shape needs an indptr of length {lines + 1}, not of shape {indptr}."
        )
    if len(data) != 1 or indices != data:
        raise ValueError(
            f"{name} is corrupt: data and indices must be vectors of one length, but their shapes are {data} "
            f"and {indices}."
        )


def check_indptr(indptr: Array, values: int, name: str, *, allow_spare: bool = False) -> None:
    """Check that `indptr` rises from 0 to `values`, or to less if spare room is allowed."""
    if indptr[0] != 0:
        raise ValueError(f"{name} is corrupt: its indptr starts at {indptr[0]}, not at 0.")
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        at = int(falls.argmax())
        hint = (
            " It probably overflowed: write the matrix again with 64-bit indices." if values >= 2**31 else ""
        )
        raise ValueError(
            f"{name} is corrupt: its indptr is decreasing at position {at}, from {indptr[at]} to "
            f"{indptr[at + 1]}.{hint}"
        )
    if indptr[-1] > values or (indptr[-1] < values and not allow_spare):
        raise ValueError(
            f"{name} is corrupt: its indptr ends at {indptr[-1]}, but data and indices have length {values}."
        )
