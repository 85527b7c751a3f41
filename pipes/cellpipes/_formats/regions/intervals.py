"""Tables of regions: their names, their chromosomes and genomes, and how they overlap.

A table has the columns `chrom`, `start` and `end`, zero-based and half open. Its index names the regions.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Sequence

import numpy as np

from cellpipes._imports import pd
from cellpipes._matrix.columns import pairs_in_ranges
from cellpipes._types import Array

COLUMNS = ["chrom", "start", "end"]
# The column in which Cell Ranger names the reference.
GENOME = "genome"
# Positions stay below this, so that one integer holds a chromosome's number and a position on it.
POSITION_LIMIT = 1 << 40
# Merging takes about 60 bytes for each region, and a sample has 100,000.
_MERGED_AT_ONCE = 16

# Genome browsers group digits with commas, and R writes 100000 as 1e+05. Excel's 1.23457E+08 has lost digits.
_POSITION = r"\d{1,3}(?:,\d{3})+|\d+|\d(?:\.\d+)?e\+\d\d"
_NAME = re.compile(rf"\s*(\S+?)(?::({_POSITION})[-:]|([-_.])({_POSITION})\3)({_POSITION})\s*")
# pandas writes 100.0 in a column that had a missing value. 100.000 may have a mark for thousands.
_FIELD = re.compile(rf"(?:{_POSITION})(?:\.0)?")
# UCSC's names of the usual assemblies, and those of the Genome Reference Consortium.
_ASSEMBLIES = {"hg19": "GRCh37", "hg38": "GRCh38", "mm9": "NCBIM37", "mm10": "GRCm38", "mm39": "GRCm39"}


def make_regions(chroms: Array, starts: Array, ends: Array, names: Array | None = None) -> pd.DataFrame:
    """Return a table of regions, which are named as `chr1:100-600` unless `names` are given."""
    starts, ends = starts.astype(np.int64), ends.astype(np.int64)
    if names is None:
        triples = zip(chroms.tolist(), starts.tolist(), ends.tolist(), strict=True)
        names = np.array([f"{chrom}:{start}-{end}" for chrom, start, end in triples], object)
    return pd.DataFrame({"chrom": chroms, "start": starts, "end": ends}, index=pd.Index(names))


def without_names(regions: pd.DataFrame) -> pd.DataFrame:
    """Return only the places, and the genome, in about a tenth of the memory. A study has many samples."""
    sides = {side: pd.to_numeric(regions[side].to_numpy(), downcast="integer") for side in COLUMNS[1:]}
    labels = {name: pd.Categorical(regions[name]) for name in ("chrom", GENOME) if name in regions}
    return pd.DataFrame(labels | sides)


def parse_position(field: object) -> float:
    """Return a number, or the one that a table's text spells, or else NaN."""
    if isinstance(field, str):
        return float(field.replace(",", "")) if _FIELD.fullmatch(field.strip()) else np.nan
    return float(field) if isinstance(field, numbers.Real) else np.nan


def is_interval(name: object) -> bool:
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


def parse_names(names: Array) -> pd.DataFrame | None:
    """Return the regions that names such as `chr1:100-600` stand for, or None if any is not such a name."""
    chroms, positions = [], []
    for name in names.tolist():
        if not isinstance(name, str) or (found := _NAME.fullmatch(name)) is None:
            return None
        chroms.append(found[1])
        positions += [float((found[2] or found[4]).replace(",", "")), float(found[5].replace(",", ""))]
    starts, ends = np.minimum(positions, POSITION_LIMIT).reshape(-1, 2).T
    return make_regions(np.array(chroms, object), starts, ends, names)


def chromosome_key(name: str) -> str:
    """Return what the spellings of one chromosome share: `1` and `chr1`, or `MT` and `chrM`."""
    key = name.lower().removeprefix("chr")
    return "m" if key == "mt" else key


def require_shared_chromosome(
    first: Iterable[str], first_name: str, second: Iterable[str], second_name: str
) -> None:
    """Refuse two lists of chromosomes that have none in common. An empty list fits any."""
    ours, theirs = list(dict.fromkeys(first)), list(dict.fromkeys(second))
    if ours and theirs and set(map(chromosome_key, ours)).isdisjoint(map(chromosome_key, theirs)):
        raise ValueError(
            f"There is no chromosome in common: {first_name} has names such as {ours[0]!r}, and "
            f"{second_name} such as {theirs[0]!r}. Check that both come from one reference genome, and "
            'rename the chromosomes of one. A missing "chr" needs no renaming.'
        )


def assemblies_in(text: str) -> set[str]:
    """Return the well-known assemblies that a text names, with one spelling for each."""
    text = text.lower()
    return {name for short, name in _ASSEMBLIES.items() if short in text or name.lower() in text}


def well_known(labels: Iterable[object]) -> list[str]:
    """Return the labels that name a well-known assembly. A custom reference may have any name."""
    return [label for label in dict.fromkeys(labels) if isinstance(label, str) and assemblies_in(label)]


def genomes_of(regions: pd.DataFrame) -> list[str]:
    return [str(label) for label in regions[GENOME].dropna().unique()] if GENOME in regions else []


def require_one_genome(genomes: Iterable[tuple[str, Iterable[object]]]) -> None:
    """Refuse sources on different genomes. Each gives its name and its genomes' labels, if it has any."""
    first: tuple[str, str, set[str]] | None = None
    for name, given in genomes:
        labels = [label for label in dict.fromkeys(given) if isinstance(label, str) and label]
        keys = {key for label in labels for key in assemblies_in(label) or [label.lower()]}
        if keys and first is None:
            first = name, labels[0], keys
        elif keys and first is not None and keys.isdisjoint(first[2]):
            raise ValueError(
                f"{first[0]} is on the genome {first[1]!r} and {name} is on {labels[0]!r}, so their "
                "positions cannot be compared. Align all samples to one reference, or lift the peaks over. "
                "If these are two names of one genome, open each sample alone, give all the same regions "
                "with .map_regions(), and stack them with cellpipes.concat()."
            )


def _on_one_axis(sets: Sequence[pd.DataFrame]) -> tuple[Array, Array, Array]:
    """Lay the chromosomes end to end. Return each one's first spelling, and all starts and ends."""
    codes, spellings = pd.factorize(np.concatenate([each["chrom"].to_numpy(object) for each in sets]))
    chrom_of, _ = pd.factorize(np.array([chromosome_key(name) for name in spellings], object))
    offsets = chrom_of[codes].astype(np.int64) * POSITION_LIMIT
    starts, ends = (np.concatenate([each[side].to_numpy(np.int64) for each in sets]) for side in COLUMNS[1:])
    return spellings[np.unique(chrom_of, return_index=True)[1]], offsets + starts, offsets + ends


def merge(sets: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the unions of overlapping regions. Regions that only touch, as tiles do, stay apart."""
    if len(sets) > _MERGED_AT_ONCE:
        return merge([merge(sets[: len(sets) // 2]), merge(sets[len(sets) // 2 :])])
    chroms, starts, ends = _on_one_axis(sets)
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    is_first = np.ones(len(starts), bool)
    is_first[1:] = starts[1:] >= reach[:-1]
    chrom_of, starts = np.divmod(starts[is_first], POSITION_LIMIT)
    return make_regions(chroms[chrom_of], starts, reach[np.roll(is_first, -1)] % POSITION_LIMIT)


def merge_checked(sets: Sequence[pd.DataFrame], names: Sequence[str]) -> pd.DataFrame:
    """Do as `merge`, unless the sets are on different genomes. The result names the genome if they do."""
    labelled = [(name, labels) for name, own in zip(names, sets, strict=True) if (labels := genomes_of(own))]
    require_one_genome(labelled)
    for own, name in zip(sets[1:], names[1:], strict=True):
        require_shared_chromosome(sets[0]["chrom"].unique(), names[0], own["chrom"].unique(), name)
    is_named = labelled and len(labelled[0][1]) == 1
    return merge(sets).assign(**{GENOME: labelled[0][1][0]}) if is_named else merge(sets)


def first_equal(regions: pd.DataFrame) -> Array:
    """Return for each region the first row that has the same place, however its chromosome is spelled."""
    _, starts, ends = _on_one_axis([regions])
    codes = pd.DataFrame({"start": starts, "end": ends}).groupby(COLUMNS[1:], sort=False).ngroup().to_numpy()
    return np.asarray(np.unique(codes, return_index=True)[1][codes])


def overlaps(first: pd.DataFrame, second: pd.DataFrame) -> tuple[Array, Array]:
    """Return the row numbers of every pair of regions that share a base, one array for each table."""
    _, starts, ends = _on_one_axis([first, second])
    ours, theirs = slice(len(first)), slice(len(first), None)
    # Of two regions that overlap, one starts inside the other. The second search leaves out equal starts.
    a, b = _starting_inside(starts[ours], ends[ours], starts[theirs])
    d, c = _starting_inside(starts[theirs] + 1, ends[theirs], starts[ours])
    return np.concatenate([a, c]), np.concatenate([b, d])


def _starting_inside(starts: Array, ends: Array, points: Array) -> tuple[Array, Array]:
    """Return the pairs of an interval and a point that lies in it."""
    order = np.argsort(points, kind="stable")
    intervals, places = pairs_in_ranges(*np.searchsorted(points[order], [starts, ends]))
    return intervals, order[places]
