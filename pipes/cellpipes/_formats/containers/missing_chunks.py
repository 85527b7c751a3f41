"""The rules that tell a chunk which was lost from one that a whole file leaves out.

HDF5 and zarr both read an absent chunk as the array's fill value. HDF5 stores every chunk that it is given,
so one that is absent was never written. zarr stores no file for a chunk or shard that holds only the fill
value, and keeps no list of the others. So a missing file is accepted only where the stored data makes that
the likely truth. Each rule raises, and names `missing_chunks="fill"` if the file may be whole.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cellpipes._formats.containers.hdf5.walked import WalkedArray
from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.containers.nodes import is_group
from cellpipes._imports import h5py, pd
from cellpipes._matrix.arrays import StoredArray

if TYPE_CHECKING:
    import zarr

# Sparse matrices store a few zeros, but do not end in this many.
_ZEROS_AT_THE_END = 64
# A few rows may truly repeat one position a few times. Past either bound, no writer made that on purpose.
_MOST_REPEATING_ROWS = 3
_MOST_REPEATS = 1000
# A true run of one value in a column seldom ends within this many cells of a chunk's edge.
_RUN_BEYOND_CHUNK = 32
_CHUNK_KEY = re.compile(r"((?:(?:codes|categories|values|mask)/)*)(?:c[./])?(?P<band>\d+)(?:[./]\d+)?")
_COPY_AGAIN = "Copy or download the store again."
_TO_FILL = 'If you know that it is whole, pass missing_chunks="fill" to read the gap as the fill value.'


def may_fill(part: SparsePart | None, fills_gaps: bool) -> bool:
    """Return whether an HDF5 array may have gaps: the user has allowed them, or it can hold only zeros."""
    return fills_gaps or (part is not None and part.is_all_zeros)


def unfinished(name: str) -> OSError:
    return OSError(
        f"A part of {name} was never written, as when the program that makes a file is interrupted. "
        f"Write the file again. {_TO_FILL}"
    )


def check_written(node: Any, name: str) -> None:
    """Check an HDF5 dataset, or those of a column's group."""
    if is_group(node):
        for member in ("categories", "codes", "levels", "mask", "values"):
            if member in node:
                check_written(node[member], name)
    elif not is_written(node):
        raise unfinished(name)


def is_written(dataset: h5py.Dataset | WalkedArray) -> bool:
    """Return whether all of an HDF5 dataset has room in the file, or a source if it is virtual."""
    if isinstance(dataset, WalkedArray):
        return dataset.chunk_table() is not None or is_written(dataset.in_h5py())
    if not dataset.size or dataset.external:
        return True
    if dataset.is_virtual:  # One that can grow is as long as its sources.
        mapped = (source.vspace.get_select_npoints() for source in dataset.virtual_sources())
        return None in dataset.maxshape or bool(sum(mapped) >= dataset.size)
    if not dataset.chunks:
        return bool(dataset.id.get_storage_size())
    count = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() >= count)


def check_end(array: StoredArray, part: SparsePart | None) -> None:
    """Check a sparse matrix's HDF5 array that has no chunks. It gets all of its room at the first write."""
    header = array.header
    if part is None or part.role == "indptr" or part.count < _ZEROS_AT_THE_END:
        return
    if header.chunks != header.shape or header.compression:
        return
    if array.read_slice(part.count - _ZEROS_AT_THE_END, part.count).any():
        return
    # Cells with one value each may all have it in the first column.
    last_row = (
        0 if part.indptr is None else part.count - part.indptr[part.indptr.searchsorted(part.count) - 1]
    )
    if part.role == "data" or last_row > 1:
        raise OSError(
            f"{header.name} ends in a run of zeros, so a part of it was never written, unless the matrix "
            f"stores zeros on purpose. Write the file again. {_TO_FILL}"
        )


class ZarrFiles:
    """The files of a zarr vector or matrix, which may hold `part` of a sparse matrix.

    A band is the files, side by side, that hold the same rows. Cells often lack a whole stretch of features,
    and seldom lack all of them, so only a band with no file at all counts as lost.
    """

    def __init__(
        self, array: zarr.Array[Any], name: str, part: SparsePart | None = None, fills_gaps: bool = False
    ) -> None:
        try:
            sizes, self.is_regular = array.shards or array.chunks, True
        except NotImplementedError:  # A grid of unequal chunks.
            sizes, self.is_regular = array.shape, False
        self.grid = [-(-length // max(1, size)) for length, size in zip(array.shape, sizes, strict=True)]
        self._fill = 0 if array.fill_value is None else array.fill_value
        self._height, self._length, self._key = sizes[0], array.shape[0], array.metadata.encode_chunk_key
        self._name, self._part, self._fills_gaps = name, part, fills_gaps
        self._accepted: set[int] = set()

    def rows(self, band: int) -> range:
        return range(band * self._height, min((band + 1) * self._height, self._length))

    def keys(self, bands: Iterable[int]) -> Iterator[str]:
        across = [range(count) for count in self.grid[1:]]
        return (self._key((band, *rest)) for band in bands for rest in itertools.product(*across))

    def check_listing(self, keys: Iterable[str]) -> None:
        """Check every file that is not among `keys`."""
        bands = {int(match["band"]) for match in map(_CHUNK_KEY.fullmatch, keys) if match}
        # A damaged header can claim any number of files, so only the first gaps are looked at.
        for band in range(min(self.grid[0], 2 * len(bands) + 1000) if all(self.grid) else 0):
            if band not in bands:
                self._check_empty(band)

    def check_missing(self, key: str, exists: Callable[[str], bool]) -> None:
        """Check a file that a read has not found."""
        if (match := _CHUNK_KEY.fullmatch(key)) and (band := int(match["band"])) not in self._accepted:
            if self._fills_gaps or not any(exists(other) for other in self.keys([band]) if other != key):
                self._check_empty(band)
            self._accepted.add(band)

    def _check_empty(self, band: int) -> None:
        if self._part is not None and self._part.is_all_zeros and self._fill == 0:
            return
        if not self._can_be_fill(rows := self.rows(band)):
            raise FileNotFoundError(
                f"{self._name} is missing chunk {band}, with entries {rows.start:,} to {rows.stop - 1:,}, "
                f"which cannot all be the fill value {self._fill}. {_COPY_AGAIN}"
            )
        if not self._fills_gaps:
            raise self.lost(band)

    def _can_be_fill(self, entries: range) -> bool:
        """Return False for indices that would make many cells repeat one feature."""
        part = self._part
        if part is None or part.role != "indices" or part.indptr is None:
            return True
        first, last = part.indptr.searchsorted([entries.start, entries.stop], side="right")
        sizes = np.diff(part.indptr[first - 1 : last + 1].clip(entries.start, entries.stop))
        repeats = sizes[sizes > 1] - 1
        is_rare = len(repeats) <= _MOST_REPEATING_ROWS and repeats.sum() <= _MOST_REPEATS
        return bool(0 <= self._fill < part.width and is_rare)

    def lost(self, band: int) -> FileNotFoundError:
        rows = self.rows(band)
        what = f"chunk {band}, with entries" if len(self.grid) == 1 else "every chunk of the cells"
        return FileNotFoundError(
            f"{self._name} is missing {what} {rows.start:,} to {rows.stop - 1:,}. zarr leaves out a chunk "
            "that holds only the fill value, but an interrupted copy looks the same. "
            f"{_COPY_AGAIN} {_TO_FILL}"
        )


def check_zarr_column(column: Any, name: str, missing_key: str, *, holds_names: bool) -> None:
    """Check a file that the read of a column has not found.

    Ordinary stores leave out many of these: a column may be all zeros, or sorted by its labels.
    """
    if not (match := _CHUNK_KEY.fullmatch(missing_key)):
        return
    member, band = match[1].rstrip("/"), int(match["band"])
    array = column[member] if member else column
    files = ZarrFiles(array, f"{name}/{member}" if member else name)
    rows = files.rows(band)
    if (holds_names or "categories" in member) and not member.endswith(("codes", "mask")):
        # Only one name can be 0. A column of blanks, as in Cell Ranger's var, has the one category "".
        is_blank = "categories" in member and array.shape == (1,)
        is_likely = is_blank or (len(rows) == 1 and array.dtype.kind in "biuf")
    elif len(rows) == array.shape[0]:
        is_likely = member != "codes" or column["categories"].shape == (1,)
    else:
        before = array[max(0, rows.start - _RUN_BEYOND_CHUNK) : rows.start]
        after = array[rows.stop : rows.stop + _RUN_BEYOND_CHUNK]
        run = pd.Series(np.concatenate([before, array[rows.start : rows.start + 1], after]))
        is_likely = run.nunique(dropna=False) == 1
    if not is_likely:
        raise files.lost(band)
