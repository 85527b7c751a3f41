"""From what users give as regions to a table of them: a DataFrame, a BED file or names."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from cellpipes._errors import listing
from cellpipes._formats.regions.intervals import (
    COLUMNS,
    POSITION_LIMIT,
    is_interval,
    make_regions,
    parse_names,
    parse_position,
)
from cellpipes._formats.text_tables import read_rows, read_text
from cellpipes._imports import pd
from cellpipes._io.location import Location, is_location
from cellpipes._types import Array

Regions: TypeAlias = "pd.DataFrame | str | os.PathLike[str] | Iterable[str]"

# The columns' titles in UCSC's tables, PyRanges and papers' supplements, in lower case.
_TITLES = {"chr": "chrom", "chromosome": "chrom", "chromstart": "start", "chromend": "end", "stop": "end"}
_ANY_TITLE = re.compile("|".join([*COLUMNS, *_TITLES]), re.IGNORECASE)
_BROWSER_LINE = re.compile(r'^"?(track|browser)[ \t].*', re.MULTILINE)


def as_regions(given: object) -> pd.DataFrame:
    """Return checked regions with distinct names. A region that is listed twice is kept once."""
    regions = as_intervals(given)
    if regions.index.has_duplicates:
        regions = regions[~regions[COLUMNS].assign(name=regions.index).duplicated().to_numpy()]
    if regions.index.has_duplicates:
        raise ValueError(
            f"Different regions share the names {listing(regions.index[regions.index.duplicated()], 3)}. "
            "Give each its own name, or name them by position with regions.reset_index()."
        )
    if regions.empty:
        raise ValueError("There are no regions. If they come from a filter, check it.")
    return regions


def as_intervals(given: object) -> pd.DataFrame:
    """Return checked regions, whose names may repeat. A DataFrame keeps its other columns."""
    if isinstance(given, pd.DataFrame):
        return _from_frame(given)
    if is_interval(given):
        given = [given]
    if is_location(given):
        return read_bed(Location(given))
    if isinstance(given, bytes | Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(
            "Regions are a DataFrame with chrom, start and end, the path of a BED file, or a list of names "
            f"such as 'chr1:100-600', and cannot be a {type(given).__name__}."
        )
    return _from_names(np.fromiter(given, object), lambda row: "The list of regions")


def _from_names(names: Array, where: Callable[[int], str]) -> pd.DataFrame:
    regions = parse_names(names)
    if regions is None:
        row = next(row for row, name in enumerate(names) if not is_interval(name))
        raise ValueError(
            f"{where(row)} has {listing(names[row : row + 1])}, which is not a region. Give a chromosome, "
            "a start and an end, or a name such as 'chr1:100-600'."
        )
    return _checked(regions, names, where)


def _titles(columns: Iterable[object], where: str) -> list[str] | None:
    """Return the titles with our names for the three that matter, or None if any of those is missing."""
    lowered = [str(title).lower().lstrip("# ") for title in columns]
    titles = [_TITLES.get(title, title) for title in lowered]
    if "chrom" not in titles and {"seqnames", "start", "end"} <= set(titles):
        raise ValueError(
            f"{where} has the column 'seqnames' of R's GRanges, whose starts may count from 1 or from 0. "
            "Rename it to 'chrom', and subtract 1 from each start if they count from 1."
        )
    return titles if set(COLUMNS) <= set(titles) else None


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    titles = _titles(frame.columns, "The table of regions")
    names = frame.index.to_numpy(object)
    if titles is None:
        if not len(names) or not is_interval(names[0]):
            raise ValueError(
                "A table of regions needs the columns chrom, start and end, or an index of names such as "
                f"'chr1:100-600'. This one has the columns {listing(frame.columns, 8)}."
            )
        regions, others = _from_names(names, lambda row: "The table of regions"), frame
    else:
        places = [titles.index(title) for title in COLUMNS]
        is_named = all(isinstance(name, str) for name in names)
        regions = _checked(
            frame.iloc[:, places], names if is_named else None, lambda row: f"Row {row} of the regions"
        )
        others = frame.drop(columns=frame.columns[places])
    others = others.drop(columns=COLUMNS, errors="ignore")
    return pd.concat([regions, others.set_axis(regions.index)], axis="columns")


def _checked(fields: pd.DataFrame, names: Array | None, where: Callable[[int], str]) -> pd.DataFrame:
    """Return the regions in three columns of text or numbers."""
    chroms = fields.iloc[:, 0].astype(str).str.strip().to_numpy(object)
    starts, ends = (positions_in(fields.iloc[:, i]) for i in (1, 2))
    is_good = (starts >= 0) & (starts < ends) & (ends < POSITION_LIMIT)
    is_good &= (starts == np.floor(starts)) & (ends == np.floor(ends))
    is_good &= fields.iloc[:, 0].notna().to_numpy() & (chroms != "")
    if not is_good.all():
        row = int(np.argmin(is_good))
        raise ValueError(
            f"{where(row)} has {listing(map(str, fields.iloc[row]))}, which is not a region. It needs a "
            "chromosome, and then two whole numbers with 0 <= start < end. The end is not included."
        )
    return make_regions(chroms, starts, ends, names)


def positions_in(column: pd.Series) -> Array:
    if column.dtype.kind in "iuf":
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    return np.fromiter(map(parse_position, column.tolist()), np.float64)


def read_bed(location: Location) -> pd.DataFrame:
    """Read a BED file, a table with a header, or a list of names."""
    header, lines, separator = read_rows(_BROWSER_LINE.sub("", read_text(location)), _ANY_TITLE)
    rows, numbers = list(lines.values()), list(lines)
    if not rows:
        problem = "has no rows below its header" if header else "is empty, or has only comments"
        raise ValueError(f"{location.name} {problem}.")
    titles = _titles(header, location.name) if header else [*COLUMNS, "name", "score", "strand"]
    if titles is None:
        raise ValueError(
            f"{location.name} needs the columns chrom, start and end, but has {listing(header, 8)}."
        )
    if header and len(rows[0]) == len(titles) + 1 and rows[0][-1]:
        titles = ["", *titles]  # R's write.table leaves the row labels out of the header.

    def where(row: int) -> str:
        return f"Line {numbers[row]} of {location.name}"

    # The commas of a name such as chr1:1,000-2,000 are no separators.
    if not header and (not any(rows[0][1:]) or is_interval(separator.join(rows[0]))):
        return _from_names(np.array([separator.join(filter(None, row)) for row in rows], object), where)
    fields = {
        title: np.array([row[i] if i < len(row) else "" for row in rows], object)
        for i, title in reversed(list(enumerate(titles)))
        if title in (*COLUMNS, "name", "strand", "")
    }
    names = next((fields[title] for title in ("name", "") if _are_names(fields.get(title))), None)
    regions = _checked(pd.DataFrame({title: fields[title] for title in COLUMNS}), names, where)
    others = ["strand"] if names is not None and names is fields.get("name") else ["name", "strand"]
    return regions.assign(**{title: fields[title] for title in others if any(fields.get(title, ()))})


def _are_names(values: Array | None) -> bool:
    """Return whether a column names its rows, which scores, row numbers, classes and dots do not."""
    if values is None or len(set(values) - {"", "."}) < len(values):
        return False
    return bool(pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").isna().any())
