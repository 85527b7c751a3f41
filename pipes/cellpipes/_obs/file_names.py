"""Match the names that a table has for files to the labels of a `source=` column, which are whole paths."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from cellpipes._errors import listing
from cellpipes._imports import pd
from cellpipes._io.location import Location
from cellpipes._io.urls import shown
from cellpipes._types import Array

_EXTENSION = re.compile(r"(\.(h5ad|h5mu|h5|hdf5|loom|zarr|mtx|mtx\.txt|parquet|zip|gz))+$")
# What Cell Ranger and GEO put after a sample's name.
_AFTER_SAMPLE = re.compile(r"[._-]((filtered|raw)_(feature|gene|peak)_bc_)?matri(x|ces)$")
_LEADING_DOTS = re.compile(r"^(\.\.?/)+")


def find_files(spellings: pd.Index, labels: pd.Index) -> Array:
    """Return for each spelling the position of the label that it stands for, or -1.

    A whole path is tried first, then the end of a path with or without its extension, then a folder on the
    way. A path that disagrees about a folder matches nothing: it may be another sample's file of that name.
    """
    by_path, by_end, by_folder = (defaultdict[str, set[int]](set) for _ in range(3))
    for number, label in enumerate(labels):
        by_path[label].add(number)
        for path in label.split(" + "):  # A dict of modalities is labelled with all its files.
            by_path[path].add(number)
            parts = path.partition("?")[0].split("/")
            stem = _EXTENSION.sub("", parts[-1])
            for last in (parts[-1], stem, _AFTER_SAMPLE.sub("", stem)):
                for end in _ends([*parts[:-1], last]):
                    by_end[end].add(number)
            for depth in range(2, len(parts)):
                for end in _ends(parts[:depth]):
                    by_folder[end].add(number)

    paths = [spelling.replace("\\", "/").rstrip("/") for spelling in spellings]
    ends = [_LEADING_DOTS.sub("", path) for path in paths]
    found = [
        by_path[spelling] or by_path[Location(path).name] or by_end[end]
        for spelling, path, end in zip(spellings, paths, ends, strict=True)
    ]
    named = set().union(*found)
    for position, (spelling, end) in enumerate(zip(spellings, ends, strict=True)):
        if not found[position] and not by_folder[end] <= named:
            found[position] = by_folder[end]
        if len(found[position]) > 1:
            candidates = labels[sorted(found[position])]
            raise ValueError(
                f"The table's {shown(spelling)!r} could be any of {listing(candidates, 3)}. "
                'Write more of the path, or name the items when you open them: source={"file": labels}.'
            )
    return np.array([min(numbers, default=-1) for numbers in found], np.int64)


def _ends(parts: list[str]) -> Iterator[str]:
    return ("/".join(parts[start:]) for start in range(len(parts)))
