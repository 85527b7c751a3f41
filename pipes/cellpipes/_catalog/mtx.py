"""Cell Ranger's Matrix Market folders."""

import codecs
import csv
import gzip
import io
import re
from functools import partial

import numpy as np
import pandas as pd

from cellpipes._catalog.items import Item
from cellpipes._catalog.messages import listing, reading
from cellpipes._catalog.tables import FrameTable, Table
from cellpipes._catalog.tenx import split_by_type
from cellpipes._storage import Location, describe_mtx, read_mtx
from cellpipes._storage.matrix import Array

# The prefix is a sample's name, as on downloads from GEO.
MATRIX_FILE = re.compile(r"(?!\._)(?P<prefix>.*?)(matrix)?\.mtx(\.gz)?", re.IGNORECASE)
FEATURE_FILES = ("features.tsv", "genes.tsv", "peaks.bed")
FEATURE_FIELDS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")
HEADINGS = {"0", "barcode", "barcodes", "x", "v1", "id", "gene_id", "gene_ids", "feature_id", "gene", "genes"}


def read_mtx_folder(location: Location) -> Item | None:
    """Give the item for a folder or for its matrix file, or None if `location` is neither."""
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
    obs = NamesTable([row[0] for row in _less_heading(read_rows(barcodes), matrix, 0)], barcodes.name)
    features = _beside(folder, prefix, FEATURE_FILES)
    var = _features_table(_less_heading(read_rows(features, ",;"), matrix, 1), features)
    return split_by_type(location.name, obs, var, partial(read_mtx, matrix, transpose=True))


def _beside(folder: Location, prefix: str, names: tuple[str, ...]) -> Location:
    prefixes = [prefix, f"{prefix}_", f"{prefix}."] if prefix[-1:].isalnum() else [prefix]
    for name in (start + name + end for start in prefixes for name in names for end in ("", ".gz")):
        if (file := folder / name).is_file():
            return file
    wanted = " or ".join(prefix + name for name in names)
    raise FileNotFoundError(f"{folder.name} has a matrix, but no {wanted} (plain or .gz) to go with it.")


def read_rows(location: Location, other_separators: str = "") -> list[list[str]]:
    """Read tab-separated text, gzipped or not, however an editor or a spreadsheet saved it."""
    with reading(location.name):
        with location.open() as file:
            raw = file.read()
        text = _decode(gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).rstrip("\x1a")
        lines = [line for line in io.StringIO(text, None) if not line.isspace()]
        fitting = [
            mark for mark in other_separators if "\t" not in text and all(mark in line for line in lines)
        ]
        reader = csv.reader(lines, delimiter=fitting[0] if fitting else "\t")
        rows = [[field.strip() for field in row] for row in reader]
    return [row for row in rows if any(row)]


def _less_heading(rows: list[list[str]], matrix: Location, axis: int) -> list[list[str]]:
    """Drop the line of column names that R and pandas write, if the matrix has no place for it."""
    if (
        rows
        and rows[0][0].lower() in HEADINGS
        and len(rows) > describe_mtx(matrix, transpose=True).shape[axis]
    ):
        return rows[1:]
    return rows


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _features_table(rows: list[list[str]], location: Location) -> Table:
    if location.basename.removesuffix(".gz").endswith(".bed"):
        peaks = ["{}:{}-{}".format(*row) for row in rows if len(row) >= 3 and not row[0].startswith("#")]
        rows = [[peak, peak, "Peaks"] for peak in peaks]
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

    def names(self) -> Array:
        return np.array(self._text.split("\t") if self.n_rows else [], dtype=object)

    def column(self, name: str) -> pd.Series:
        raise KeyError(f"{self.name} has no column {name!r}.")
