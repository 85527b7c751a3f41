"""Warn where a stage is about to take logarithms of logarithms."""

import contextlib
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._cache.matrices import DeviceCache
from cellpipes._datapipes.nodes import feed_of, flatten
from cellpipes._errors import listing, warn
from cellpipes._feeds.paired import owner_of
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._matrix.matrix import Matrix, RowSpans
from cellpipes._stages.transforms import MatrixStage
from cellpipes._types import Array, Rows

# The names of the stages that end in a logarithm, and of those that leave logged values logged.
_LOGGING, _KEEPING = ("log1p", "clr", "tfidf"), ("select", "normalize")
_CELLS_IN_FILE = 8
# The check decodes at most this much in all. It counts each file as at least the second figure, for opening it.
_MOST_BYTES, _FEWEST_BYTES_IN_FILE = 32 << 20, 256 << 10
# No count has a logarithm above this, even to base 2.
_HIGHEST_LOG = 30
# A cell's smallest few values are compared, to within what float16 keeps of them. Values that are no
# logarithms pass one comparison in fifty, so several are required.
_SMALLEST, _TOLERANCE, _FEWEST_COMPARISONS = 4, 0.01, 4


def warn_if_logged(pipe: IterDataPipe[Any], key: str, stage: str) -> None:
    """Look at the earlier stages, and at a few cells of each file unless it stores integers."""
    problem, source = f".{stage}({key!r}) takes logarithms of values that are already logged", key
    for earlier in reversed(flatten(pipe)[1]):
        if earlier.name == "map":
            return
        if isinstance(earlier, MatrixStage) and earlier.out == source:
            if earlier.name in _LOGGING:
                warn(f"{problem}, by .{earlier!r}. Leave out one of the two.")
            if earlier.name not in _KEEPING:
                return
            source = earlier.key
    if not isinstance(feed := feed_of(pipe), SelectionFeed):
        return
    selection = feed.selection
    if (owner := owner_of(selection, source)) is not None:
        selection, source = owner.cells, source.removeprefix(f"{owner.prefix}_")
    if names := _logged_files(selection, source):
        warn(
            f"{problem}, to judge by a few cells of {listing(names, 3)}. If the counts are in a layer, open "
            'that, as in matrices={"X": "layers/counts"}. Otherwise leave out this stage for such files.'
        )


def _logged_files(selection: Selection, key: str) -> list[str]:
    catalog = selection.catalog
    if catalog is None or (matrix := catalog.matrices.get(key)) is None:
        return []
    if matrix.dtype.kind != "f" or isinstance(matrix, DeviceCache):
        return []
    files, profile = catalog._pairings, matrix.read_profile
    starts = np.cumsum([0, *(file.n_cells for file in files)])
    # Each file's first cell, or its end. Cells that lie together are read together.
    rows = None if selection.rows is None else np.sort(selection.rows)
    edges = starts if rows is None else np.searchsorted(rows, starts.astype(rows.dtype))
    used = np.flatnonzero(np.diff(edges))
    cost = max(profile.row_bytes * max(profile.chunk_rows, _CELLS_IN_FILE), _FEWEST_BYTES_IN_FILE)
    spread = np.linspace(0, len(used) - 1, min(len(used), int(_MOST_BYTES // cost))).astype(int)
    names = []
    for file in used[spread].tolist():
        own = np.arange(edges[file], min(edges[file] + _CELLS_IN_FILE, edges[file + 1]))
        own = own if rows is None else np.unique(rows[own]).astype(np.int64)
        if profile.chunk_rows > _CELLS_IN_FILE:
            own = own[own < own[0] + profile.chunk_rows]
        # What cannot be read is reported when a batch needs it, with the batches before it delivered.
        with contextlib.suppress(OSError, ValueError):
            if _are_logged(_values_of(matrix, own)):
                names.append(files[file].label or files[file].name)
    return names


def _values_of(matrix: Matrix, rows: Rows) -> list[Array]:
    found = matrix.read(rows)
    cells = (
        [found.data[start:end] for start, end in zip(found.starts, found.ends, strict=True)]
        if isinstance(found, RowSpans)
        else list(found)
    )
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
