"""obs and var, from each pipeline's lists of barcodes and features."""

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.mtx.file_names import is_there, list_name
from cellpipes._formats.mtx.name_lists import read_barcodes, read_features, read_peaks
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table
from cellpipes._formats.text_tables import ROW_LABELS, read_table, read_text, typed
from cellpipes._io.location import Location
from cellpipes._types import Array

FEATURE_FIELDS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")
# Parse's column of barcodes, today and in its first pipelines.
_PARSE_BARCODES = ("bc_wells", "cell_barcode")


def role_of(location: Location) -> str:
    """Return the word that names a list's content, such as "barcodes" or "motifs"."""
    name = list_name(location.basename)
    return name.role if name else ""


def read_obs(location: Location, expected: int) -> Table:
    if role_of(location) != "cell_metadata":
        return NamesTable(read_barcodes(location, expected), location.name)
    frame, separator = read_table(location)
    # Anyone else's table of that name need not be in the matrix's order.
    if not (columns := [name for name in _PARSE_BARCODES if name in frame]):
        raise ValueError(
            f"{location.name} is not Parse's list of cells: it has {listing(frame, 8)}, and no bc_wells. "
            "Its first line must name the columns, between commas, semicolons or tabs. Or give the barcodes "
            "in the matrix's order, with cellpipes.formats.MatrixMarket(barcodes=)."
        )
    frame = frame.drop(columns=ROW_LABELS, errors="ignore")
    for name in frame.columns.difference([*columns, "sample"]):  # A sample may be named 1.
        frame[name] = typed(frame[name], separator, location.name, refuse_unclear=False)
    return FrameTable(frame.set_index(columns[0]), location.name)


def read_var(location: Location, expected: int) -> pd.DataFrame:
    role, basename = role_of(location), location.basename.removesuffix(".gz")
    rows = (read_peaks if basename.endswith(".bed") else read_features)(location, expected)
    if role == "motifs":
        rows = [[row[0], "".join(row[1:2]), "Motifs"] for row in rows]
    elif basename.endswith(".genes.txt"):
        rows = _with_kallisto_names(rows, location.parent / f"{basename.removesuffix('txt')}names.txt")
    frame = _features_frame(rows, location)
    # The ending tells Parse's table from Cell Ranger's genes.tsv for a sample named "all".
    is_parse = role == "all_genes" and basename.endswith(".csv")
    return frame.rename(columns={"feature_types": "genome"}) if is_parse else frame


def _with_kallisto_names(rows: list[list[str]], plain: Location) -> list[list[str]]:
    location = plain if is_there(plain) else plain.parent / f"{plain.basename}.gz"
    if not is_there(location):
        return rows
    names = read_text(location).splitlines()  # A gene with no name has an empty line.
    if len(names) < len(rows) or any(names[len(rows) :]):
        raise ValueError(f"{location.name} has {len(names):,} names for {len(rows):,} genes.")
    return [[row[0], name.strip()] for row, name in zip(rows, names, strict=False)]


def _features_frame(rows: list[list[str]], location: Location) -> pd.DataFrame:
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
    return pd.DataFrame(fields, index=pd.Index(names, dtype=object))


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
