"""Which lists of barcodes and features belong to a Matrix Market file, going by the files' names.

A name is a sample's words and a role's, in any order: GSM1_a_barcodes.tsv.gz or GSM1_barcodes_a.tsv.gz.
"""

import re
from functools import cache, cached_property
from typing import Literal, NamedTuple, TypeAlias

from cellpipes._errors import listing
from cellpipes._io.location import Location

Kind: TypeAlias = Literal["barcodes", "features"]
Words: TypeAlias = tuple[str, ...]

MATRIX_FILE = re.compile(r"(?!\._)(?P<stem>(?P<prefix>.*?)(matrix)?)\.mtx(\.txt)?(\.gz)?", re.IGNORECASE)
# By preference, where a sample has several lists of one kind.
_ROLES: dict[Kind, Words] = {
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


class MatrixName(NamedTuple):
    sample: Words
    # "" for a sample's main matrix.
    layer: str


class ListName(NamedTuple):
    sample: Words
    role: str


def _words(text: str) -> Words:
    return tuple(word for word in re.findall(r"[^_.\s-]+", text.lower()) if word not in _MATRIX_WORDS)


@cache
def matrix_name(basename: str) -> MatrixName | None:
    if (match := MATRIX_FILE.fullmatch(basename)) is None:
        return None
    layer = _LAYER.search(match["stem"])
    return MatrixName(_words(match["stem"][: layer.start() if layer else None]), layer[0] if layer else "")


@cache
def list_name(basename: str) -> ListName | None:
    match = _LIST_FILE.fullmatch(basename)
    if match is None or matrix_name(basename) or not (roles := list(_ROLE.finditer(match["stem"]))):
        return None
    stem, last = match["stem"], roles[-1]
    return ListName(_words(f"{stem[: last.start()]} {stem[last.end() :]}"), last[0].lower())


def without_gzipped_twins(basenames: list[str]) -> list[str]:
    there = set(basenames)
    return [name for name in basenames if not (name.endswith(".gz") and name[:-3] in there)]


def is_there(location: Location) -> bool:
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
        match = MATRIX_FILE.fullmatch(matrix.basename)
        self._prefix = match["prefix"] if match else ""

    def find(self, kind: Kind) -> Location:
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
        raise FileNotFoundError(
            f"{self._folder.name} has a matrix, but no {wanted} (plain or .gz) to go with it. If the {kind} "
            f"of {self._matrix.basename} are in another file, name it with {choose}."
        )

    def _cell_ranger_list(self, kind: Kind) -> Location | None:
        """Look for the usual names first, which spares listing a folder of thousands of samples."""
        prefix = self._prefix
        starts = [prefix, f"{prefix}_", f"{prefix}."] if prefix[-1:].isalnum() else [prefix]
        names = (a + name + z for a in starts for name in _CELL_RANGER_LISTS[kind] for z in ("", ".gz"))
        return next((self._folder / name for name in names if is_there(self._folder / name)), None)

    @cached_property
    def _basenames(self) -> list[str]:
        try:
            names = [file.basename for file in self._folder.children()]
        except OSError:
            names = []
        if not names:
            stem = self._matrix.basename.partition(".")[0]
            usual = (name.format(stem) + end for name in _USUAL_LISTS for end in ("", ".gz"))
            names = [name for name in usual if is_there(self._folder / name)]
        return without_gzipped_twins(names)

    def _lists(self, kind: Kind) -> dict[str, ListName]:
        names = {basename: list_name(basename) for basename in self._basenames}
        return {basename: name for basename, name in names.items() if name and name.role in _ROLES[kind]}

    def _candidates(self, kind: Kind) -> list[str]:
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
