"""Distinguish a chunk that a zarr store has lost from one that zarr left out.

zarr stores no file for a chunk or shard that holds only the fill value, and keeps no list of the others. So
a missing file is read as the fill value only where the stored data makes that the likely truth.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.core.sync import sync
from zarr.storage import StorePath, WrapperStore

from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._formats.containers.nodes import is_group
from cellpipes._matrix.arrays import TO_FILL

# A few rows may truly repeat one position a few times. Past either bound, no writer made that on purpose.
_MOST_REPEATING_ROWS = 3
_MOST_REPEATS = 1000
# A true run of one value in a column seldom ends within this many cells of a chunk's edge.
_RUN_BEYOND_CHUNK = 32
_CHUNK_KEY = re.compile(r"((?:(?:codes|categories|values|mask)/)*)(?:c[./])?(?P<band>\d+)(?:[./]\d+)?")
_REMEDY = "Copy or download the store again."


class Files:
    """The files of a vector or a matrix. A band is the files, side by side, that hold the same rows."""

    def __init__(self, array: "zarr.Array[Any]") -> None:
        try:
            sizes, self.is_regular = array.shards or array.chunks, True
        except NotImplementedError:  # A grid of unequal chunks.
            sizes, self.is_regular = array.shape, False
        self.grid = [-(-length // max(1, size)) for length, size in zip(array.shape, sizes, strict=True)]
        self.fill = 0 if array.fill_value is None else array.fill_value
        self._height, self._length, self._key = sizes[0], array.shape[0], array.metadata.encode_chunk_key

    def rows(self, band: int) -> range:
        return range(band * self._height, min((band + 1) * self._height, self._length))

    def keys(self, bands: Iterable[int]) -> Iterator[str]:
        across = [range(count) for count in self.grid[1:]]
        return (self._key((band, *rest)) for band in bands for rest in itertools.product(*across))

    def lost(self, band: int, name: str) -> FileNotFoundError:
        rows = self.rows(band)
        what = f"chunk {band}, with entries" if len(self.grid) == 1 else "every chunk of the cells"
        return FileNotFoundError(
            f"{name} is missing {what} {rows.start:,} to {rows.stop - 1:,}. zarr leaves out a chunk that "
            f"holds only the fill value, but an interrupted copy looks the same. {_REMEDY} {TO_FILL}"
        )


class Gaps:
    """Raises for the missing files of a dense matrix, or of the array that holds `part` of a sparse one."""

    def __init__(self, files: Files, name: str, part: SparsePart | None, *, fills_gaps: bool) -> None:
        self._files, self._name, self._part, self._fills_gaps = files, name, part, fills_gaps
        self._accepted: set[int] = set()

    def check_listing(self, keys: Iterable[str]) -> None:
        """Check every file that is not among `keys`."""
        bands = {int(match["band"]) for match in map(_CHUNK_KEY.fullmatch, keys) if match}
        # A damaged header can claim any number of files, so only the first gaps are looked at.
        for band in range(min(self._files.grid[0], 2 * len(bands) + 1000) if all(self._files.grid) else 0):
            if band not in bands:
                self._check_empty(band)

    def check_missing(self, key: str, exists: Callable[[str], bool]) -> None:
        """Check a file that a read has not found."""
        if (match := _CHUNK_KEY.fullmatch(key)) and (band := int(match["band"])) not in self._accepted:
            # Cells often lack a whole stretch of features, and seldom lack all of them.
            others = (other for other in self._files.keys([band]) if other != key)
            if self._fills_gaps or not any(map(exists, others)):
                self._check_empty(band)
            self._accepted.add(band)

    def _check_empty(self, band: int) -> None:
        files, part = self._files, self._part
        if part is not None and part.is_all_zeros and files.fill == 0:
            return
        if not self._is_possible(rows := files.rows(band)):
            raise FileNotFoundError(
                f"{self._name} is missing chunk {band}, with entries {rows.start:,} to {rows.stop - 1:,}, "
                f"which cannot all be the fill value {files.fill}. {_REMEDY}"
            )
        if not self._fills_gaps:
            raise files.lost(band, self._name)

    def _is_possible(self, entries: range) -> bool:
        """Return whether these entries could all be the fill value. An indptr has its own checks."""
        part = self._part
        if part is None or part.role != "indices" or part.indptr is None:
            return True
        first, last = part.indptr.searchsorted([entries.start, entries.stop], side="right")
        sizes = np.diff(part.indptr[first - 1 : last + 1].clip(entries.start, entries.stop))
        repeats = sizes[sizes > 1] - 1
        is_rare = len(repeats) <= _MOST_REPEATING_ROWS and repeats.sum() <= _MOST_REPEATS
        return bool(0 <= self._files.fill < part.width and is_rare)


def is_stored(array: "zarr.Array[Any]", key: str) -> bool:
    return sync((array.store_path / key).exists())


def check_column(column: Any, name: str, missing_key: str, *, holds_names: bool) -> None:
    """Check a file that the read of a column has not found.

    Ordinary stores leave out many of these: a column may be all zeros, or sorted by its labels.
    """
    if not (match := _CHUNK_KEY.fullmatch(missing_key)):
        return
    member, band = match[1].rstrip("/"), int(match["band"])
    array = column[member] if member else column
    files = Files(array)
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
        raise files.lost(band, f"{name}/{member}" if member else name)


class _WatchedStore(WrapperStore[Store]):
    missing: set[str]

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        found = await super().get(key, prototype, byte_range)
        if found is None:
            self.missing.add(key)
        return found


@contextmanager
def watching(node: Any, check: Callable[[str], None]) -> Iterator[Any]:
    """Yield the same array or group, and then `check` the key of each file that its reads did not find."""
    store = _WatchedStore(node.store)
    store.missing, path = set(), StorePath(store, node.path)
    try:
        if is_group(node):
            yield zarr.Group(zarr.AsyncGroup(node.metadata, path))  # type: ignore[attr-defined]
        else:
            yield zarr.Array(zarr.AsyncArray(node.metadata, path))
    finally:  # If the reader has raised, a lost chunk is the likely cause.
        for key in sorted(store.missing):
            check(key.removeprefix(f"{node.path}/"))


def watching_matrix(array: "zarr.Array[Any]", gaps: Gaps) -> Any:
    """Return what opens an array of a matrix for `LibraryArray`, in a store of the user's."""
    return partial(watching, array, partial(gaps.check_missing, exists=partial(is_stored, array)))
