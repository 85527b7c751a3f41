"""Cell Ranger's Matrix Market folders."""

import re
from functools import cache, partial

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.dataset import Dataset
from cellpipes._formats.mtx.matrix import describe_mtx, read_mtx
from cellpipes._formats.mtx.name_lists import read_barcodes, read_features, read_peaks
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table
from cellpipes._formats.tenx import TenxModality, split_by_type
from cellpipes._io.location import Location
from cellpipes._types import Array

# The prefix is a sample's name, as on downloads from GEO.
MATRIX_FILE = re.compile(r"(?!\._)(?P<prefix>.*?)(matrix)?\.mtx(\.gz)?", re.IGNORECASE)
FEATURE_FILES = ("features.tsv", "genes.tsv", "peaks.bed")
FEATURE_FIELDS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")


def read(location: Location, name: str) -> Dataset | None:
    """Return the dataset for a folder or for its matrix file, or None if `location` is neither."""
    if location.is_dir():
        folder, files = location, {file.basename: file for file in location.children()}
        by_prefix = {m["prefix"]: m[0] for m in map(MATRIX_FILE.fullmatch, sorted(files, reverse=True)) if m}
        if not by_prefix:
            return None
        if len(by_prefix) > 1:
            raise ValueError(
                f"{location.name} holds several matrices: {listing(sorted(by_prefix.values()), 10)}. "
                "Open one of these files, or a list of them."
            )
        ((prefix, basename),) = by_prefix.items()
        matrix = files[basename]
    elif match := MATRIX_FILE.fullmatch(location.basename):
        folder, prefix, matrix = location.parent, match["prefix"], location
    else:
        return None
    barcodes = _beside(folder, prefix, ("barcodes.tsv",))
    features = _beside(folder, prefix, FEATURE_FILES)
    describe = cache(partial(describe_mtx, matrix, transpose=True))
    obs = NamesTable(read_barcodes(barcodes, lambda: describe().shape[0]), barcodes.name)
    read_names = read_peaks if features.basename.removesuffix(".gz").endswith(".bed") else read_features
    var = _features_table(read_names(features, lambda: describe().shape[1]), features)
    whole = TenxModality(name, obs, var, partial(read_mtx, matrix, transpose=True), describe)
    return Dataset(name, split_by_type(whole), format="10x mtx")


def _beside(folder: Location, prefix: str, names: tuple[str, ...]) -> Location:
    prefixes = [prefix, f"{prefix}_", f"{prefix}."] if prefix[-1:].isalnum() else [prefix]
    for name in (start + name + end for start in prefixes for name in names for end in ("", ".gz")):
        if (file := folder / name).is_file():
            return file
    wanted = " or ".join(prefix + name for name in names)
    raise FileNotFoundError(f"{folder.name} has a matrix, but no {wanted} (plain or .gz) to go with it.")


def _features_table(rows: list[list[str]], location: Location) -> Table:
    width = max((max(i for i, field in enumerate(row) if field) + 1 for row in rows), default=1)
    for number, row in enumerate(rows, 1):
        # Without its type, a feature would silently join the wrong modality.
        if width >= 3 and not "".join(row[2:3]):
            raise ValueError(f"{location.name}: feature {number}, {row[0]!r}, has no type in column 3.")
    fields = {
        field: [row[i] if i < len(row) else "" for row in rows]
        for i, field in enumerate(FEATURE_FIELDS[:width])
    }
    ids = fields["gene_ids"]
    names = [name or id_ for name, id_ in zip(fields.pop("name", ids), ids, strict=True)]
    return FrameTable(pd.DataFrame(fields, index=pd.Index(names, dtype=object)), location.name)


class NamesTable(Table):
    """Barcodes alone, in one string: a Python string for each would take several times the memory."""

    def __init__(self, names: list[str], name: str) -> None:
        self.name, self.n_rows, self.columns = name, len(names), []
        self._text = "\t".join(barcode.replace("\t", " ") for barcode in names)
        # Where each barcode starts in the text, and where one more would.
        self._starts = np.cumsum(np.fromiter(map(len, ["", *names]), np.int64) + 1) - 1

    def names(self, rows: slice = ALL_ROWS) -> Array:
        start, stop, _ = rows.indices(self.n_rows)
        text = self._text[self._starts[start] : self._starts[stop] - 1]
        return np.array(text.split("\t") if start < stop else [], dtype=object)

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        raise KeyError(f"{self.name} has no column {name!r}.")
