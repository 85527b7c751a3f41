"""The warning about logarithms of values that are already logged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from cellpipes._cache.matrices import device_of
from cellpipes._errors import listing, warn
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._io.urls import is_url
from cellpipes._matrix.matrix import RowSpans
from cellpipes._partners.reading import owner_of
from cellpipes._stages.transforms import OneMatrixStage
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import feed_of, flatten
from cellpipes._types import Array

_CELLS_IN_FILE = 8
# The check decodes at most this much in all. Opening a file counts as a part of it, and as a large one if
# that means waiting for a server, so it looks at no more than 128 local files or 4 remote ones.
_MOST_BYTES, _LOCAL_FILE_BYTES, _REMOTE_FILE_BYTES = 32 << 20, 256 << 10, 8 << 20
# No count has a logarithm above this, even to base 2.
_HIGHEST_LOG = 30
# A cell's smallest few values are compared, to within what float16 keeps of them. Values that are no
# logarithms pass one comparison in fifty, so several are required.
_SMALLEST, _TOLERANCE, _FEWEST_COMPARISONS = 4, 0.01, 4


def warn_if_logged(pipe: IterDataPipe[Any], stage: OneMatrixStage) -> None:
    """Look at the stages before this one, and then at a few cells of the source."""
    key = stage.key
    problem = f".{stage.name}({key!r}) takes logarithms of values that are already logged"
    for earlier in reversed(flatten(pipe)[1]):
        if earlier.name == "map":
            return
        if isinstance(earlier, OneMatrixStage) and earlier.out == key:
            if earlier.takes_log:
                warn(f"{problem}, by .{earlier!r}. Leave out one of the two.")
            if not earlier.keeps_log:
                return
            key = earlier.key
    if not isinstance(feed := feed_of(pipe), SelectionFeed):
        return
    cells, prefix = owner_of(feed.selection, key)
    if names := list(_logged_files(cells, key.removeprefix(prefix))):
        warn(
            f"{problem}, to judge by a few cells of {listing(names, 3)}. If the counts are in a layer, open "
            'that, as in matrices={"X": "layers/counts"}. Otherwise leave out this stage for such files.'
        )


def _logged_files(cells: Selection, key: str) -> Iterator[str]:
    matrix = cells.reader.matrices.get(key)
    if cells.catalog is None or matrix is None or matrix.dtype.kind != "f" or device_of(matrix):
        return
    files, profile = cells.catalog.pairings, matrix.read_profile
    starts = np.cumsum([0, *(file.n_cells for file in files)])
    rows = None if cells.rows is None else np.sort(cells.rows)
    # Where each file's cells begin among the sorted rows.
    edges = starts if rows is None else np.searchsorted(rows, starts.astype(rows.dtype))
    used = np.flatnonzero(np.diff(edges))
    is_remote = cells.cached_where is None and any(is_url(file.name) for file in files)
    decoded = profile.row_bytes * max(profile.chunk_rows, _CELLS_IN_FILE)
    n_files = int(_MOST_BYTES // max(decoded, _REMOTE_FILE_BYTES if is_remote else _LOCAL_FILE_BYTES))
    for file in used[np.linspace(0, len(used) - 1, min(len(used), n_files)).astype(int)].tolist():
        own = np.arange(edges[file], min(edges[file] + _CELLS_IN_FILE, edges[file + 1]))
        own = own if rows is None else np.unique(rows[own]).astype(np.int64)
        if profile.chunk_rows > _CELLS_IN_FILE:  # A subset's next cells may each lie in another chunk.
            own = own[own < own[0] + profile.chunk_rows]
        # What cannot be read is reported when a batch needs it, with the batches before it delivered.
        with contextlib.suppress(OSError, ValueError):
            if _are_logged(_nonzeros(matrix.read(own))):
                yield files[file].name


def _nonzeros(rows: RowSpans | Array) -> list[Array]:
    cells = map(rows.data.__getitem__, map(slice, *rows[:2])) if isinstance(rows, RowSpans) else rows
    return [values[values != 0].astype(np.float64) for values in cells if values.any()]


def _are_logged(cells: list[Array]) -> bool:
    """Return whether undoing a logarithm shows an order in the values that they lack as they are.

    Small values alone prove nothing, since normalised and fractional counts have them too.
    """
    values = np.concatenate([np.empty(0), *cells])
    if not ((values > 0) & (values < _HIGHEST_LOG)).all() or (values == np.rint(values)).all():
        return False
    for base in (np.e, 2, 10):
        undone = [np.expm1(np.log(base) * each) for each in cells]
        if any(shows(undone) and not shows(cells) for shows in (_are_multiples, _have_one_total)):
            return True
    return False


def _are_multiples(cells: list[Array]) -> bool:
    """Return whether most cells look like counts times a factor of their own."""
    smallest = [np.unique(values)[:_SMALLEST] for values in cells]
    ratios = [values[1:] / values[0] for values in smallest if len(values) > 1]
    whole = [each for each in ratios if np.abs(each - np.rint(each)).max() < _TOLERANCE and each[-1] < 1e4]
    return sum(map(len, whole)) >= _FEWEST_COMPARISONS and 2 * len(whole) > len(ratios)


def _have_one_total(cells: list[Array]) -> bool:
    totals = np.array([values.sum() for values in cells])
    return len(totals) >= _FEWEST_COMPARISONS and bool(np.ptp(totals) < 1e-4 * totals.max())
