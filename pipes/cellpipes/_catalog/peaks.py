"""Features that are intervals: whether files can be matched by their names, and their maps onto regions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cellpipes._catalog.naming import NamedBy, NameLists, with_old_names
from cellpipes._errors import listing
from cellpipes._formats.regions import intervals
from cellpipes._formats.regions.inputs import as_intervals, positions_in
from cellpipes._formats.regions.intervals import COLUMNS, GENOME
from cellpipes._formats.tables import FrameTable, Table, read_names
from cellpipes._imports import pd
from cellpipes._io.many import for_each_file
from cellpipes._matrix.columns import ColumnMap
from cellpipes._types import Array

# Names such as "hsa-mir-1-2" read as intervals too, but as shorter ones than any peak.
_NARROWEST_PEAK = 20
# The first name of a list that only numbers its peaks, as peak callers and anndata's default index do.
_NUMBERED = re.compile(r"0|.*(peak|region)[_ .-]?\d+", re.IGNORECASE)


def has_peaks(names: Array) -> bool:
    """Return whether a list starts or ends with a peak. Some files list their genes and peaks together."""
    return bool(_peaks_among(_ends(names))[0].size)


def _ends(values: Array) -> Array:
    return np.append(values[:1], values[-1:])


def _peaks_among(names: Array) -> tuple[Array, pd.DataFrame]:
    """Return the places of the names that are peaks, and their regions."""
    places = np.arange(len(names))
    if (regions := intervals.parse_names(names)) is None:
        places = np.flatnonzero([intervals.is_interval(name) for name in names])
        regions = intervals.parse_names(names[places])
        assert regions is not None
    widths = (regions["end"] - regions["start"]).to_numpy()
    is_plain = np.array([":" in name or name.startswith("chr") for name in names[places]], bool)
    is_peak = widths >= np.where(is_plain, 1, _NARROWEST_PEAK)
    return places[is_peak], regions[is_peak]


def named_by_position(tables: Sequence[Table], *, always: bool) -> list[Table] | None:
    """Rename numbered peaks by their var's positions, if those differ between the tables or are asked for."""
    starts = [
        next((name for name in table.columns if str(name).lower() == "start"), None) for table in tables
    ]
    firsts = (name for table in tables for name in read_names(table, slice(1)))
    if not all(starts) or not all(map(_NUMBERED.fullmatch, firsts)):
        return None
    columns = (table.column(str(name)).to_numpy() for table, name in zip(tables, starts, strict=True))
    first = next(columns)
    if not always and all(np.array_equal(first, other) for other in columns):
        return None
    frames = (with_old_names(table.frame().reset_index(drop=True), read_names(table)) for table in tables)
    return [FrameTable(as_intervals(frame), table.name) for frame, table in zip(frames, tables, strict=True)]


def require_one_genome(tables: Iterable[Table]) -> None:
    labelled = (table for table in tables if GENOME in table.columns)
    intervals.require_one_genome((table.name, table.column(GENOME, slice(1))) for table in labelled)


def matched_by_position(lists: NameLists, tables: Iterable[Table]) -> list[Array]:
    """Give each peak the code of its first spelling, and refuse lists whose peaks were called apart.

    `tables` are those of all files, which may be on different genomes even where their lists are equal.
    """
    coded, vocabulary, sources = lists.coded, lists.vocabulary.to_numpy(), lists.sources
    if not _peaks_among(vocabulary[np.unique(np.concatenate(list(map(_ends, coded))))])[0].size:
        return coded
    require_one_genome(tables)
    if len(coded) == 1:
        return coded
    places, regions = _peaks_among(vocabulary)
    first_spelling, row_of = np.arange(len(vocabulary)), np.full(len(vocabulary), -1)
    first_spelling[places], row_of[places] = places[intervals.first_equal(regions)], np.arange(len(places))
    coded = [first_spelling[codes] for codes in coded]

    def rows_in(number: int) -> Array:
        rows: Array = row_of[coded[number]]
        return rows[rows >= 0]

    for later in range(1, len(coded)):
        # All pairs would take too long in a long list.
        for earlier in dict.fromkeys([0, later - 1]):
            _require_shared_peaks(regions, rows_in(earlier), sources[earlier], rows_in(later), sources[later])
    return coded


def _require_shared_peaks(
    regions: pd.DataFrame, ours: Array, our_name: str, theirs: Array, their_name: str
) -> None:
    first, second = regions.iloc[ours], regions.iloc[theirs]
    intervals.require_shared_chromosome(
        first["chrom"].unique(), our_name, second["chrom"].unique(), their_name
    )
    first, second = first[~np.isin(ours, theirs)], second[~np.isin(theirs, ours)]
    (left, right), n_equal = intervals.overlaps(first, second), len(theirs) - len(second)
    if (n_shifted := len(np.unique(right))) > n_equal:
        raise ValueError(
            f"{our_name} and {their_name} each have their own peaks: {n_equal:,} are equal, and "
            f"{n_shifted:,} only overlap, as {first.index[left[0]]!r} and {second.index[right[0]]!r} do. A "
            'join by name would drop most peaks, or give each sample its own columns. Pass peaks="merge" to '
            "map all files onto their merged peaks, or peaks=regions for regions of your own. For Cell "
            'Ranger folders, add fragments=True, which gives exact counts. peaks="exact" matches by name.'
        )


def require_one_place(coded: Mapping[Table, Array], names: Array) -> None:
    """Refuse regions that have one name and different places. `coded` has each row's entry of `names`.

    A table of regions begins with their places. A var that has its genes' positions among other columns is
    not compared, since a gene stays the same in another annotation.
    """
    tables = [table for table in coded if table.columns[:3] == COLUMNS]
    if len(tables) < 2:
        return
    # For each name: the last table that had it, and a hash of its place there.
    owners, known = np.full(len(names), -1), np.zeros(len(names), np.uint64)
    read = for_each_file(_hashed_places, tables, (table.name for table in tables), "comparing regions")
    for number, (table, places) in enumerate(zip(tables, read, strict=True)):
        is_single = np.bincount(coded[table])[coded[table]] == 1
        codes, places = coded[table][is_single], places[is_single]
        if len(moved := codes[(owners[codes] >= 0) & (known[codes] != places)]):
            pair = [
                (each, int(np.argmax(coded[each] == moved[0]))) for each in (tables[owners[moved[0]]], table)
            ]
            first, second = (
                "{}:{}-{} in {}".format(*(each.column(side).iloc[row] for side in COLUMNS), each.name)
                for each, row in pair
            )
            raise ValueError(
                f"The region {names[moved[0]]!r} is {first}, but {second}, so one column would mix them. "
                'Give all samples the same regions, or pass peaks="exact" to match by name.'
            )
        owners[codes], known[codes] = number, places


def _hashed_places(table: Table) -> Array:
    with table.opened():
        chrom, start, end = (table.column(name) for name in COLUMNS)
    codes, spellings = pd.factorize(chrom, use_na_sentinel=False)
    keys = pd.util.hash_array(np.array([intervals.chromosome_key(str(each)) for each in spellings], object))
    places = pd.DataFrame({"chrom": keys[codes], "start": positions_in(start), "end": positions_in(end)})
    return np.asarray(pd.util.hash_pandas_object(places, index=False))


def peaks_of(named: NamedBy) -> pd.DataFrame:
    """Return the regions of a file's features, which must all be intervals."""
    table, names = named.table, named.names()
    try:
        peaks = as_intervals(names)
    except ValueError as error:
        odd = [name for name in names if not intervals.is_interval(name)]
        if not odd:
            error.add_note(f"These are the features of {table.name}.")
            raise
        raise ValueError(
            f"peaks= needs features with names such as 'chr1:100-600', but {table.name} has "
            f"{listing(odd, 3)}. Open each file alone, keep its peaks with .select(), and stack the files "
            "with cellpipes.concat(parts, peaks=...)."
        ) from None
    genome = {GENOME: table.column(GENOME).array} if GENOME in table.columns else {}
    return intervals.without_names(peaks.assign(**genome))


def merged_peaks(tables: Sequence[Table]) -> pd.DataFrame:
    """Return the merged peaks of these var tables."""
    peaks = [peaks_of(NamedBy(table, None)) for table in tables]
    return intervals.merge_checked(peaks, [table.name for table in tables])


def onto_regions(peaks: pd.DataFrame, source: str, regions: pd.DataFrame) -> ColumnMap:
    """Return the map that adds each peak to every region that it overlaps."""
    known = [intervals.well_known(intervals.genomes_of(each)) for each in (peaks, regions)]
    intervals.require_one_genome(zip([source, "the table of regions"], known, strict=True))
    intervals.require_shared_chromosome(
        peaks["chrom"].unique(), source, regions["chrom"].unique(), "the table of regions"
    )
    return ColumnMap.of_pairs(*intervals.overlaps(peaks, regions), len(peaks), len(regions))


def map_onto(var: pd.DataFrame, source: str, regions: pd.DataFrame) -> ColumnMap:
    """Return the map of `Cells.map_regions`. Features are intervals by their names, or else by their var."""
    names = var.index.to_numpy(object)
    by_name = all(map(intervals.is_interval, names))
    try:
        peaks = as_intervals(var.filter([GENOME]) if by_name else var)
    except ValueError as error:
        odd = [name for name in names if not intervals.is_interval(name)]
        error.add_note(
            f"map_regions() needs the features of {source} to be intervals."
            + f" If only some are, unlike {listing(odd, 3)}, keep those with .select()." * bool(odd)
        )
        raise
    return onto_regions(peaks, source, regions)
