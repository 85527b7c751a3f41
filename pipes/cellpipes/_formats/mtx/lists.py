"""obs and var, from each pipeline's lists of barcodes and features.

The lists of barcodes and features beside a Matrix Market file, as Cell Ranger, pandas and R save them.

`expected` is how many names the matrix has a place for.
"""

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.mtx.folder import is_there, list_name
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table
from cellpipes._formats.tenx import has_cell_ranger_type
from cellpipes._formats.text_tables import ROW_LABELS, TextRows, read_list, read_table, read_text, typed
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


HEADINGS = {"0", "barcode", "barcodes", "x", "v1", "id", "gene_id", "gene_ids", "feature_id", "gene", "genes"}


def read_barcodes(location: Location, expected: int) -> list[str]:
    heading, rows = _split_heading(read_list(location), expected)
    is_numbered = _starts_with_numbers(rows) and (
        _starts_unnamed(heading, rows)
        or (_are_names(_column(rows, 1)) and (_counts_up(rows) or not _are_numbers(_column(rows, 1))))
    )
    return _column(rows, int(is_numbered))


def read_features(location: Location, expected: int) -> TextRows:
    """Return rows of id, name, type and so on, as far as the file has them."""
    heading, rows = _split_heading(read_list(location, ",;"), expected)
    if _has_row_labels(heading, rows):
        rows = [row[1:] for row in rows]
    elif _starts_unnamed(heading, rows):
        return _from_var(heading, rows)
    if _holds_types(rows, 0):
        raise ValueError(
            f"{location.name} starts with the feature types. Order its columns as id, name, type."
        )
    return [[row[0], *row] for row in rows] if _holds_types(rows, 1) else rows


def read_peaks(location: Location, expected: int) -> TextRows:
    """Return the intervals of a BED file as `read_features` would."""
    rows = [row for row in read_list(location, ",;") if not row[0].startswith("#")]
    rows = [row for row in _split_heading(rows, expected)[1] if len(row) >= 3]
    # The chromosome may be a number too, so it is told from a row number by what follows.
    is_numbered = all(len(row) > 3 for row in rows) and (
        not _are_numbers(_column(rows, 1)) or (_counts_up(rows) and _are_numbers(_column(rows, 3)))
    )
    peaks = ["{}:{}-{}".format(*row[is_numbered:]) for row in rows]
    return [[peak, peak, "Peaks"] for peak in peaks]


def _split_heading(rows: TextRows, expected: int) -> tuple[list[str], TextRows]:
    """Take off the line of column names that R and pandas write, if the matrix has no place for it."""
    if not rows:
        return [], rows
    first, rest = rows[0], rows[1:]
    is_likely = (
        first[0].lower() in HEADINGS
        or _starts_unnamed(first, rest)
        or (not first[0].isdecimal() and _starts_with_numbers(rest))
    )
    return (first, rest) if is_likely and len(rows) > expected else ([], rows)


def _starts_unnamed(heading: list[str], rows: TextRows) -> bool:
    """Return whether the heading marks the first column as row labels: pandas leaves a blank, and R a gap."""
    return bool(heading and rows) and (not heading[0] or len(heading) + 1 == len(rows[0]))


def _has_row_labels(heading: list[str], rows: TextRows) -> bool:
    """Return whether a column stands before the features' ids, which may themselves be numbers."""
    if _holds_types(rows, 3) and not _holds_types(rows, 2):
        return True
    if not _starts_with_numbers(rows):
        return False
    if _starts_unnamed(heading, rows):
        return True
    # After a numeric id and a name comes a type. After a row number and an id comes a name.
    has_type = len(rows[0]) > 2 and (_holds_types(rows, 2) or not _are_names(_column(rows, 2)))
    return _counts_up(rows) and not has_type


def _from_var(heading: list[str], rows: TextRows) -> TextRows:
    """Return the features of a saved `var`, whose row labels are the names."""
    titles = heading if not heading[0] else ["", *heading]
    ids = titles.index("gene_ids") if "gene_ids" in titles else 0
    types = [i for i in range(1, len(titles)) if _holds_types(rows, i)][:1]
    return [list(row) for row in zip(*(_column(rows, i) for i in (ids, 0, *types)), strict=True)]


def _column(rows: TextRows, number: int) -> list[str]:
    return [row[number] if number < len(row) else "" for row in rows]


def _holds_types(rows: TextRows, number: int) -> bool:
    """Return whether most of a column is Cell Ranger's feature types: one gene could be named like one."""
    # About 100 rows, from all over the list.
    sample = _column(rows[:: len(rows) // 100 + 1], number)
    return 2 * sum(has_cell_ranger_type([kind]) for kind in sample) > len(sample)


def _starts_with_numbers(rows: TextRows) -> bool:
    return bool(rows) and all(len(row) > 1 and row[0].isdecimal() for row in rows)


def _counts_up(rows: TextRows) -> bool:
    """Return whether the first column is 0, 1, 2 ... or 1, 2, 3 ..."""
    return any(all(row[0] == str(n) for n, row in enumerate(rows, start)) for start in (0, 1))


def _are_numbers(fields: list[str]) -> bool:
    return all(field.isdecimal() for field in fields)


def _are_names(fields: list[str]) -> bool:
    """Return whether the fields are mostly distinct, unlike a type or a sample."""
    return 2 * len(set(fields) - {""}) > len(fields)
