"""Parquet files with a row for each cell. This module finds them, and so imports no pyarrow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field

from cellpipes._formats.contract import Modality
from cellpipes._imports import pd, require
from cellpipes._io.location import Location, PathOrURL, is_location

_MAGIC = b"PAR1"


@dataclass(frozen=True, eq=False)
class Parquet:
    """Parquet files in which each row is a cell, with a list of values, and usually one of features.

    Give it to `cellpipes.open`. The matrix is `X`, and the columns that hold no lists are `obs`.

    Parameters
    ----------
    files
        A file, a folder, a glob, or a list of these; local or remote.
    features, values
        The two list columns. A feature is a row number of `var`, a name in its index, or a `token`.
        With no `features`, each list of values is dense: it has one for every row of `var`.
    var
        The features: a DataFrame, a parquet file, or their names. A table that is indexed by numbers takes
        its names from its first column of text.
    token
        The column of `var` that holds what `features` lists. By default, one that has the same name.
    barcode
        The column that names the cells. By default it is the index that pandas wrote, or else row numbers.
    marker
        A token that is dropped, with its value, where it comes first in a cell.

    Examples
    --------
    >>> import tempfile, numpy as np, pandas as pd, cellpipes
    >>> table = pd.DataFrame({"genes": [[0, 1], [1]], "counts": [np.float32([5, 1]), np.float32([2])]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table.to_parquet(f"{folder}/cells.parquet")
    ...     source = cellpipes.formats.Parquet(folder, features="genes", values="counts", var=["CD4", "CD19"])
    ...     cellpipes.open(source).fetch([0, 1])["X"].to_dense().tolist()
    [[5.0, 1.0], [0.0, 2.0]]
    """

    files: PathOrURL | Sequence[PathOrURL] = field(repr=False)  # A URL may be signed.
    _: KW_ONLY
    features: str | None = None
    values: str
    var: pd.DataFrame | PathOrURL | Sequence[str] = field(repr=False)
    token: str | None = None
    barcode: str | None = None
    marker: int | str | None = None


def read(source: Location | Parquet) -> Modality | None:
    """Open a `Parquet`, or a file or folder in a known layout."""
    files = _listed_files(source.files) if isinstance(source, Parquet) else _find_files(source)
    if not files:
        return None
    require("pyarrow.parquet", "parquet", f"Reading {files[0]}")
    from cellpipes._formats.parquet import layouts

    if isinstance(source, Parquet):
        return layouts.open_described(source, files)
    return layouts.open_known(source, files)


def _find_files(location: Location) -> list[Location]:
    """Return a parquet file itself, or those in a folder's `data`, or else those in the folder."""
    if location.is_file():
        with location.file().open() as stream:
            if (start := stream.read(len(_MAGIC))) == _MAGIC:
                return [location]
        # A web server may answer for a folder with a page that lists it.
        if not location.is_remote or not start.startswith(b"<"):
            return []
    # A web server may refuse the listing of a folder that it lacks, which is an error for a glob.
    for folder in filter(Location.is_dir, (location / "data", location)):
        # Writers leave notes under names that begin with these, and the atlases' tables are not cells.
        found = [
            each
            for each in folder.glob("*.parquet")
            if not each.basename.startswith((".", "_")) and not each.basename.endswith("_metadata.parquet")
        ]
        if found:
            return found
    return []


def _listed_files(given: PathOrURL | Sequence[PathOrURL]) -> list[Location]:
    if isinstance(given, set | frozenset):
        raise TypeError("A set of files has no fixed order, so its cells would have none. Give sorted(...).")
    items = [given] if is_location(given) or not isinstance(given, Iterable) else list(given)
    files: list[Location] = []
    for location in (found for item in items for found in Location(item).expand()):
        # Going by the name saves thousands of remote files a request each. Their footers are checked later.
        is_file = location.basename.endswith(".parquet") and (location.is_remote or location.is_file())
        found = [location] if is_file and len(items) + len(files) > 1 else _find_files(location)
        if not found and not location.exists():
            raise location.not_found()
        if not found:
            raise ValueError(f"{location} is neither a parquet file nor a folder that holds some.")
        files += found
    if not files:
        raise ValueError("The list of parquet files is empty. If it comes from a glob, check the pattern.")
    return files
