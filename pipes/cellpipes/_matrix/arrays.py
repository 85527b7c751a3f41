"""Stored arrays of one or two dimensions, read by runs of rows. Matrices are made of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellpipes._errors import reading
from cellpipes._matrix.checks import check_fits
from cellpipes._matrix.matrix import Version
from cellpipes._types import Array, Rows

# How an error ends, if the chunk that it misses may have been left out on purpose.
TO_FILL = 'If you know that it is whole, pass missing_chunks="fill" to read the gap as the fill value.'


@dataclass(frozen=True)
class Header:
    """What a file says about an array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # The array's own shape, if it is not chunked.
    chunks: tuple[int, ...]
    compression: str | None = None
    # What an unwritten chunk holds.
    fill: float | np.generic = 0

    def __post_init__(self) -> None:
        if len(self.chunks) != len(self.shape) or min(self.chunks, default=1) < 1:
            raise ValueError(
                f"{self.name} is corrupt: it has the shape {self.shape} and chunks of {self.chunks}."
            )

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-size // chunk) for size, chunk in zip(self.shape, self.chunks, strict=True))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def fill_bytes(self) -> Array:
        return np.array([self.fill], self.dtype).view(np.uint8)


class StoredArray(ABC):
    header: Header
    # Rows in the unit that is decoded or fetched whole; 0 if a single row is cheap to read.
    unit_rows: float = 0.0
    # Bytes that the array takes in its file, where that is known.
    stored_bytes: int | None = None
    # Differs once the array has been written again. None if nothing would show that.
    version: Version | None = None

    @abstractmethod
    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        """Put rows `starts[i]:ends[i]`, which are in range, one run after another into `out`.

        `out` is C-contiguous, not empty, of just that size, and of the stored type.
        """

    def will_need(self, starts: Rows, ends: Rows) -> None:  # noqa: B027
        """Take the hint that these runs are about to be read."""

    def read_slice(self, start: int, stop: int) -> Array:
        header = self.header
        check_fits((stop - start) * header.row_bytes, "reading it", header.name)
        out = np.empty((stop - start, *header.shape[1:]), header.dtype)
        if out.size:
            with reading(header.name):
                self.read_into(np.array([start]), np.array([stop]), out)
        return out


def split_runs(starts: Rows, ends: Rows, height: int) -> Rows:
    """Cut runs where bands of `height` rows meet, joining those that follow each other.

    Returns rows of (band, first row within it, row in the output, number of rows), sorted by band.
    """
    filled = ends > starts
    starts, ends = starts[filled], ends[filled]
    apart = np.flatnonzero(starts[1:] != ends[:-1])
    starts, ends = starts[np.append(0, apart + 1)], ends[np.append(apart, -1)]
    first = starts // height
    counts = (ends - 1) // height - first + 1
    bands = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
    low = np.maximum(starts.repeat(counts) - bands * height, 0)
    lengths = np.minimum(ends.repeat(counts) - bands * height, height) - low
    pieces: Rows = np.stack([bands, low, lengths.cumsum() - lengths, lengths], axis=1)
    order: Rows = bands.argsort(kind="stable")
    return pieces[order]


class LibraryArray(StoredArray):
    """Read through h5py, zarr or dask: slower, but right for every filter and layout."""

    def __init__(self, header: Header, opener: Callable[[], AbstractContextManager[Any]]) -> None:
        self.header = header
        self._opener = opener
        few_megabytes = max(1, (4 << 20) // max(1, header.row_bytes))
        unchunked = header.chunks == header.shape and not header.compression
        self._height = min(header.chunks[0], few_megabytes) if unchunked else header.chunks[0]
        self.unit_rows = self._height

    def read_into(self, starts: Rows, ends: Rows, out: Array) -> None:
        pieces = split_runs(starts, ends, self._height)
        with self._opener() as array:
            for band in np.split(pieces, np.flatnonzero(np.diff(pieces[:, 0])) + 1):
                top = int(band[0, 0]) * self._height
                first, last = int(band[:, 1].min()), int((band[:, 1] + band[:, 3]).max())
                values = np.asarray(array[top + first : top + last]).reshape(last - first, *out.shape[1:])
                for _, low, target, length in band.tolist():
                    out[target : target + length] = values[low - first : low - first + length]
