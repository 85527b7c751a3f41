"""Regions that come from a reference: tiles from its chromosomes' sizes, and genes from its annotation."""

from __future__ import annotations

import numbers
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from cellpipes._errors import listing
from cellpipes._formats.regions.intervals import (
    GENOME,
    POSITION_LIMIT,
    assemblies_in,
    make_regions,
    parse_position,
)
from cellpipes._formats.text_header import is_blank
from cellpipes._formats.text_tables import open_lines, read_rows, read_text
from cellpipes._imports import pd
from cellpipes._io.location import Location, is_location
from cellpipes._matrix.columns import pairs_in_ranges

# A human genome has 6 million tiles of 500 bases. With its name, a tile takes about 100 bytes.
_MOST_TILES = 50_000_000
_SIZES_TITLE = re.compile("(?P<name>chr|chrom|chromosome)|(?P<size>size|length)", re.IGNORECASE)
# GTF writes `key "value";`, and GFF3 `key=value;`. A spreadsheet doubles the quotes.
_ATTRIBUTE = re.compile(r'(\w+)[\s=]+(?:"+([^"]*)"+|([^;"]*))')
_GENE_ID = re.compile(r'gene_id[\s="]+([^;"]*)')


def _whole(value: object, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a whole number, not {value!r}.")
    if not (least <= float(value) < POSITION_LIMIT and float(value).is_integer()):
        raise ValueError(f"{what} must be a whole number from {least} to {POSITION_LIMIT:,}, not {value}.")
    return int(float(value))


def tiles(sizes: object, width: object) -> pd.DataFrame:
    width = _whole(width, "width", 1)
    if is_location(sizes):
        pairs = _read_sizes(Location(sizes))
    elif isinstance(sizes, Mapping | pd.Series):
        pairs = [(str(name), _whole(size, f"The size of {name!r}", 1)) for name, size in sizes.items()]
    else:
        raise TypeError(
            "sizes must be a dict from chromosome to length, or the path of a chrom.sizes file, not a "
            f"{type(sizes).__name__}."
        )
    chroms, lengths = np.array([name for name, _ in pairs], object), np.array([n for _, n in pairs], np.int64)
    if (repeats := pd.Index(chroms).duplicated()).any():
        raise ValueError(f"The sizes list {chroms[repeats][0]!r} twice. They need one length a chromosome.")
    counts = -(-lengths // width)
    if counts.sum() > _MOST_TILES:
        raise ValueError(
            f"That makes {counts.sum():,} tiles, and the limit is {_MOST_TILES:,}. Choose a larger width."
        )
    owners, places = pairs_in_ranges(np.zeros_like(counts), counts)
    return make_regions(chroms[owners], places * width, np.minimum((places + 1) * width, lengths[owners]))


def _read_sizes(location: Location) -> list[tuple[str, int]]:
    header, rows, _ = read_rows(read_text(location), _SIZES_TITLE)
    if not rows:
        raise ValueError(f"{location.name} lists no chromosome.")
    found = [_SIZES_TITLE.fullmatch(title) for title in header]
    places = {match.lastgroup: place for place, match in enumerate(found) if match}
    first = next(iter(rows.values()))
    if len(first) == len(header) + 1 and first[-1]:  # R leaves the row labels out of the header.
        places = {kind: place + 1 for kind, place in places.items()}
    size_at = places.get("size", places.get("name", 0) + 1)
    name_at = places.get("name", size_at - 1)
    pairs = []
    for number, fields in rows.items():
        name, size = ("".join(fields[place : place + 1]) for place in (name_at, size_at))
        if not (name and 0 < (length := parse_position(size)) < POSITION_LIMIT):
            raise ValueError(
                f"Line {number} of {location.name} has {listing(fields, 3)}, but needs a chromosome's name "
                "and then its length."
            )
        pairs.append((name, int(length)))
    return pairs


class _Gene(NamedTuple):
    chrom: str
    # Zero-based and half open.
    start: int
    end: int
    strand: str
    gene_id: str
    name: str
    biotype: str


def genes(
    location: Location, upstream: object, biotypes: str | Collection[str] | None, max_length: object
) -> pd.DataFrame:
    upstream = _whole(upstream, "upstream", 0)
    longest = POSITION_LIMIT if max_length is None else _whole(max_length, "max_length", 1)
    table, header = _read_genes(location)
    if table.empty:
        raise ValueError(f"{location.name} lists no gene. It needs GTF or GFF3 lines with a gene_id.")
    is_kept = table["end"] - table["start"] <= longest
    if biotypes is not None and (table["biotype"] != "").any():
        is_kept &= table["biotype"].isin([biotypes] if isinstance(biotypes, str) else list(biotypes))
    if not is_kept.any():
        raise ValueError(
            f"{location.name} has no gene with biotypes={biotypes!r} and max_length={max_length}. Its "
            f"biotypes are {listing(table['biotype'].unique(), 8)}. None keeps all genes."
        )
    from anndata.utils import make_index_unique  # Here, so that `import cellpipes` does not wait for it.

    table = table[is_kept]
    is_minus = (table["strand"] == "-").to_numpy()
    starts = np.maximum(table["start"].to_numpy() - upstream * ~is_minus, 0)
    ends = table["end"].to_numpy() + upstream * is_minus
    names = make_index_unique(pd.Index(table["name"].to_numpy(object))).to_numpy(object)
    regions = make_regions(table["chrom"].to_numpy(object), starts, ends, names)
    regions = regions.assign(strand=table["strand"].array, gene_id=table["gene_id"].array)
    # The header of an annotation that was lifted over names both genomes.
    assemblies = assemblies_in(header)
    return regions.assign(**{GENOME: assemblies.pop()}) if len(assemblies) == 1 else regions


def _read_genes(location: Location) -> tuple[pd.DataFrame, str]:
    """Return the genes, and the comments above them. A file may have gigabytes of text.

    A gene with no line of its own spans its parts. UCSC writes all genes so, and people their transgenes.
    """
    whole: list[_Gene] = []
    parts: list[_Gene] = []
    ids, header = {""}, ""
    with open_lines(location) as lines:
        for number, line in enumerate(lines, 1):
            fields = line.split("\t", 8)
            if line.startswith("##FASTA"):
                break
            if line.startswith(("#", '"#', "track ", "browser ")) or is_blank(line):
                header += "" if whole or parts else line
            elif len(fields) < 9 or _is_gene(fields[2]):
                whole.append(_parse_gene(fields, f"Line {number} of {location.name}"))
                ids.add(whole[-1].gene_id)
            elif (found := _GENE_ID.search(fields[8])) and found[1] not in ids:
                parts.append(_parse_gene(fields, f"Line {number} of {location.name}"))
    loose = pd.DataFrame([part for part in parts if part.gene_id not in ids], columns=_Gene._fields)
    how = {"start": "min", "end": "max", "name": "first", "biotype": "max"}
    # UCSC repeats ids on other chromosomes.
    spans = loose.groupby(["gene_id", "chrom", "strand"], sort=False, as_index=False).agg(how)
    rows = [*(gene for gene in whole if gene.gene_id), *spans[list(_Gene._fields)].itertuples(index=False)]
    return pd.DataFrame(rows, columns=_Gene._fields), header


def _is_gene(kind: str) -> bool:
    """GFF3 also has types such as `pseudogene`, `ncRNA_gene` and `protein_coding_gene`."""
    return kind.strip().lower().endswith("gene")


def _parse_gene(fields: list[str], where: str) -> _Gene:
    first, last = (int(text) if text.strip().isdecimal() else 0 for text in [*fields[3:5], "", ""][:2])
    if len(fields) < 9 or not 1 <= first <= last < POSITION_LIMIT:
        raise ValueError(
            f"{where} is not GTF or GFF3: {listing([field[:40].strip() for field in fields], 5)}. A line "
            "needs nine fields between tabs, with a start and an end as the fourth and fifth."
        )
    given = {key: (quoted or bare).strip() for key, quoted, bare in _ATTRIBUTE.findall(fields[8])}

    def first_of(*keys: str) -> str:
        return next((given[key] for key in keys if given.get(key)), "")

    gene_id = first_of("gene_id", "ID") if _is_gene(fields[2]) else first_of("gene_id")
    name, biotype = first_of("gene_name", "Name", "gene"), first_of("gene_type", "gene_biotype", "biotype")
    return _Gene(fields[0].strip(), first - 1, last, fields[6].strip(), gene_id, name or gene_id, biotype)
