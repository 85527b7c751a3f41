"""The lists of barcodes and features beside a Matrix Market file: which they are, and what they hold.

A name is a sample's words and a role's, in any order: GSM1_a_barcodes.tsv.gz or GSM1_barcodes_a.tsv.gz.
Lists are read as Cell Ranger, pandas and R save them. `expected` is how many names the matrix has room for.
"""

import re
from functools import cache, cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table
from cellpipes._formats.tenx import has_cell_ranger_type
from cellpipes._formats.text_tables import ROW_LABELS, TextRows, read_list, read_table, read_text, typed
from cellpipes._io.location import Location
from cellpipes._types import Array

_Kind: TypeAlias = Literal["barcodes", "features"]
Words: TypeAlias = tuple[str, ...]

_MATRIX_FILE = re.compile(r"(?!\._)(?P<stem>(?P<prefix>.*?)(matrix)?)\.mtx(\.txt)?(\.gz)?", re.IGNORECASE)
# By preference, where a sample has several lists of one kind.
_ROLES: dict[_Kind, Words] = {
    "barcodes": ("barcodes", "barcode", "quants_mat_rows", "cell_metadata"),
    "features": ("features", "genes", "peaks", "motifs", "quants_mat_cols", "all_genes"),
}
_CELL_RANGER_LISTS = {"barcodes": ["barcodes.tsv"], "features": ["features.tsv", "genes.tsv", "peaks.bed"]}
# What is asked for by name where a web server lists no folders.
_USUAL_LISTS = (
    *("barcodes.tsv", "features.tsv", "genes.tsv", "motifs.tsv", "cell_metadata.csv", "all_genes.csv"),
    *("quants_mat_rows.txt", "quants_mat_cols.txt", "{}.barcodes.txt", "{}.genes.txt"),
)
_LIST_FILE = re.compile(r"(?!\._)(?P<stem>.*)\.(tsv|txt|csv|bed)(\.gz)?", re.IGNORECASE)
_ROLE = re.compile(
    rf"(?<![a-z])({'|'.join(sorted(sum(_ROLES.values(), ()), key=len, reverse=True))})(?![a-z])",
    re.IGNORECASE,
)
# STARsolo's, and kallisto's. Its sums have names too common to count anywhere but after "genes.".
_LAYER = re.compile(
    r"(?<![a-z])(spliced|unspliced|ambiguous|mature|nascent|UniqueAndMult-[a-z]+|umiDedup-\w+"
    r"|(?<=genes\.)(?:total|cell|nucleus))$",
    re.IGNORECASE,
)
_MATRIX_WORDS = {"matrix", "count", "counts", "dge", "sparse", "quants", "mat"}
_GEO_SAMPLE = re.compile(r"gsm\d+")

_FEATURE_FIELDS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")
# Parse's column of barcodes, today and in its first pipelines.
_PARSE_BARCODES = ("bc_wells", "cell_barcode")
_HEADINGS = {
    "0",
    "barcode",
    "barcodes",
    "x",
    "v1",
    "id",
    "gene_id",
    "gene_ids",
    "feature_id",
    "gene",
    "genes",
}


class MatrixName(NamedTuple):
    sample: Words
    # "" for a sample's main matrix.
    layer: str


class _ListName(NamedTuple):
    sample: Words
    role: str


def _words(text: str) -> Words:
    return tuple(word for word in re.findall(r"[^_.\s-]+", text.lower()) if word not in _MATRIX_WORDS)


@cache
def matrix_name(basename: str) -> MatrixName | None:
    if (match := _MATRIX_FILE.fullmatch(basename)) is None:
        return None
    layer = _LAYER.search(match["stem"])
    return MatrixName(_words(match["stem"][: layer.start() if layer else None]), layer[0] if layer else "")


@cache
def _list_name(basename: str) -> _ListName | None:
    match = _LIST_FILE.fullmatch(basename)
    if match is None or matrix_name(basename) or not (roles := list(_ROLE.finditer(match["stem"]))):
        return None
    stem, last = match["stem"], roles[-1]
    return _ListName(_words(f"{stem[: last.start()]} {stem[last.end() :]}"), last[0].lower())


def without_gzipped_twins(basenames: list[str]) -> list[str]:
    there = set(basenames)
    return [name for name in basenames if not (name.endswith(".gz") and name[:-3] in there)]


def _is_there(location: Location) -> bool:
    """Look for a file whose name is a guess. A bucket that may not be listed forbids whatever it lacks."""
    try:
        return location.is_file()
    except PermissionError:
        return False


def _is_of_another_sample(words: Words, own: Words, samples: list[Words]) -> bool:
    """Return whether a list's name points to one of `samples`, or to an accession that is not our own."""
    its, ours = (set(filter(_GEO_SAMPLE.fullmatch, each)) for each in (words, own))
    return bool(ours and its - ours) or any(sample[: len(words)] == words for sample in samples)


class Companions:
    """The files beside one matrix."""

    def __init__(self, matrix: Location) -> None:
        self._matrix, self._folder = matrix, matrix.parent
        match = _MATRIX_FILE.fullmatch(matrix.basename)
        self._prefix = match["prefix"] if match else ""

    def has_barcodes(self) -> bool:
        """Return whether any list of barcodes is there, even one whose name does not fit the matrix."""
        return bool(self._cell_ranger_list("barcodes") or self._lists("barcodes"))

    def find(self, kind: _Kind) -> Location:
        """Return the matrix's list of this kind, or raise if there is none or several."""
        if own := self._cell_ranger_list(kind):
            return own
        found = self._candidates(kind)
        if len(found) == 1:
            return self._folder / found[0]
        choose = f"cellpipes.open(cellpipes.formats.MatrixMarket({self._matrix.basename!r}, {kind}=PATH))"
        if found:
            raise ValueError(
                f"It is unclear which {kind} go with {self._matrix.name}: {listing(found, 10)}. "
                f"Say which, with {choose}."
            )
        start = "" if self._prefix[-1:].isalnum() else self._prefix
        wanted = " or ".join(start + name for name in _CELL_RANGER_LISTS[kind])
        if kind == "barcodes" and not self.has_barcodes():
            choose += ". If there are none, leave barcodes= out of that call, and the cells are numbered"
        raise FileNotFoundError(
            f"{self._folder.name} has a matrix, but no {wanted} (plain or .gz) to go with it. If the {kind} "
            f"of {self._matrix.basename} are in another file, name it with {choose}."
        )

    def _cell_ranger_list(self, kind: _Kind) -> Location | None:
        """Look for the usual names first, which spares listing a folder of thousands of samples."""
        prefix = self._prefix
        starts = [prefix, f"{prefix}_", f"{prefix}."] if prefix[-1:].isalnum() else [prefix]
        names = (a + name + z for a in starts for name in _CELL_RANGER_LISTS[kind] for z in ("", ".gz"))
        return next((self._folder / name for name in names if _is_there(self._folder / name)), None)

    @cached_property
    def _basenames(self) -> list[str]:
        try:
            names = [file.basename for file in self._folder.children()]
        except OSError:
            names = []
        if not names:
            stem = self._matrix.basename.partition(".")[0]
            usual = (name.format(stem) + end for name in _USUAL_LISTS for end in ("", ".gz"))
            names = [name for name in usual if _is_there(self._folder / name)]
        return without_gzipped_twins(names)

    def _lists(self, kind: _Kind) -> dict[str, _ListName]:
        names = {basename: _list_name(basename) for basename in self._basenames}
        return {basename: name for basename, name in names.items() if name and name.role in _ROLES[kind]}

    def _candidates(self, kind: _Kind) -> list[str]:
        """Return the lists that fit best: the layer's own, the sample's, then those that samples share."""
        own = matrix_name(self._matrix.basename) or MatrixName(_words(self._matrix.basename), "")
        lists = self._lists(kind)
        matrices = [own, *filter(None, map(matrix_name, self._basenames))]
        taken = {each.sample + layer for each in matrices for layer in ((), _words(each.layer))}
        free = {basename: name for basename, name in lists.items() if name.sample not in taken}
        tiers = [
            [basename for basename, name in lists.items() if name.sample == sample]
            for sample in (own.sample + _words(own.layer), own.sample)
        ]
        for length in reversed(range(len(own.sample))):
            tiers.append([basename for basename, name in free.items() if name.sample == own.sample[:length]])
        if kind == "features":  # A series has one accession, and each of its samples another.
            samples = [each.sample for each in matrices]
            samples += [each.sample for each in self._lists("barcodes").values()]
            tiers.append(
                [each for each in free if not _is_of_another_sample(free[each].sample, own.sample, samples)]
            )
        best = next(filter(None, tiers), [])
        if len({lists[basename].sample for basename in best}) == 1:
            roles = {lists[basename].role for basename in best}
            if not roles & {"peaks", "motifs"}:  # These are other features, and not another name for them.
                first = min(roles, key=_ROLES[kind].index)
                return [basename for basename in best if lists[basename].role == first]
        return best


def role_of(location: Location | None) -> str:
    """Return the word that names a list's content, such as "barcodes" or "motifs"."""
    name = location and _list_name(location.basename)
    return name.role if name else ""


def read_obs(location: Location | None, expected: int) -> Table:
    if location is None:
        return _NamesTable(list(map(str, range(expected))), "the row numbers")
    if role_of(location) != "cell_metadata":
        return _NamesTable(_read_barcodes(location, expected), location.name)
    frame, separator = read_table(location, re.compile("|".join(_PARSE_BARCODES)), counts=("_count", "_wind"))
    # Anyone else's table of that name need not be in the matrix's order.
    if not (columns := [name for name in _PARSE_BARCODES if name in frame]):
        raise ValueError(
            f"{location.name} is not Parse's list of cells: it has {listing(frame, 8)}, and no bc_wells. "
            "Its header must name the columns, between commas, semicolons or tabs. Or give the barcodes "
            "in the matrix's order, with cellpipes.formats.MatrixMarket(barcodes=)."
        )
    if ROW_LABELS in frame:
        del frame[ROW_LABELS]
    for name in frame.columns.difference([*columns, "sample"]):  # A sample may be named 1.
        frame[name] = typed(frame[name], separator, location.name, refuse_unclear=False)
    frame.index = frame.pop(columns[0])  # `set_index` would copy the table.
    return FrameTable(frame, location.name)


def read_var(location: Location, expected: int) -> pd.DataFrame:
    role, basename = role_of(location), location.basename.removesuffix(".gz")
    rows = (_read_peaks if basename.endswith(".bed") else _read_features)(location, expected)
    if role == "motifs":
        rows = [[row[0], "".join(row[1:2]), "Motifs"] for row in rows]
    elif basename.endswith(".genes.txt"):
        rows = _with_kallisto_names(rows, location.parent / f"{basename.removesuffix('txt')}names.txt")
    frame = _features_frame(rows, location)
    # The ending tells Parse's table from Cell Ranger's genes.tsv for a sample named "all".
    is_parse = role == "all_genes" and basename.endswith(".csv")
    return frame.rename(columns={"feature_types": "genome"}) if is_parse else frame


def _with_kallisto_names(rows: list[list[str]], plain: Location) -> list[list[str]]:
    location = plain if _is_there(plain) else plain.parent / f"{plain.basename}.gz"
    if not _is_there(location):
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
        for i, field in enumerate(_FEATURE_FIELDS[:width])
    }
    ids = fields["gene_ids"]
    names = [name or id_ for name, id_ in zip(fields.pop("name", ids), ids, strict=True)]
    return pd.DataFrame(fields, index=pd.Index(names, dtype=object))


class _NamesTable(Table):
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


def _read_barcodes(location: Location, expected: int) -> list[str]:
    heading, rows = _split_heading(read_list(location), expected)
    is_numbered = _starts_with_numbers(rows) and (
        _starts_unnamed(heading, rows)
        or (_are_names(_column(rows, 1)) and (_counts_up(rows) or not _are_numbers(_column(rows, 1))))
    )
    return _column(rows, int(is_numbered))


def _read_features(location: Location, expected: int) -> TextRows:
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


def _read_peaks(location: Location, expected: int) -> TextRows:
    """Return the intervals of a BED file as `_read_features` would."""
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
        first[0].lower() in _HEADINGS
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
