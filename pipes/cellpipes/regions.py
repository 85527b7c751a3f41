"""Genomic regions, for `Cells.map_regions` and `open(peaks=...)`.

Regions are a DataFrame with the columns `chrom`, `start` and `end`, which are zero-based and half open, as in
BED. Its index names them. Wherever regions are taken, the path of a BED file or names such as `chr1:100-600`
and `chr1-100-600` serve too. `1` and `chr1` are the same chromosome.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping

from cellpipes._formats.regions import genome, inputs, intervals
from cellpipes._formats.regions.inputs import Regions
from cellpipes._imports import pd
from cellpipes._io.location import Location

__all__ = ["genes", "merge", "read", "tiles"]


def read(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read regions from a plain or gzipped file.

    Parameters
    ----------
    path
        The path or URL of a BED or narrowPeak file, of a table with the columns `chrom`, `start` and `end`,
        or of a list of names. A column of names is the index if its names all differ. Otherwise regions are
        named by their positions.

    Examples
    --------
    >>> import pathlib, tempfile, cellpipes
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "peaks.bed")
    ...     _ = path.write_text("chr1 100 600")
    ...     cellpipes.regions.read(path)
                 chrom  start  end
    chr1:100-600  chr1    100  600
    """
    return inputs.read_bed(Location(path))


def merge(*sets: Regions) -> pd.DataFrame:
    """Return the unions of overlapping regions, in order along each chromosome.

    Regions that only touch stay apart. Chromosomes keep their first spelling and their order.

    Parameters
    ----------
    *sets
        The regions to merge, such as each sample's peaks.

    Examples
    --------
    >>> import cellpipes
    >>> cellpipes.regions.merge(["chr1:100-600", "chr1:900-950"], ["1-500-900"]).index.tolist()
    ['chr1:100-900', 'chr1:900-950']
    """
    if not sets:
        raise TypeError("merge() needs at least one set of regions.")
    tables = [inputs.as_intervals(each) for each in sets]
    return intervals.merge_checked(tables, [f"set {number}" for number in range(len(tables))])


def tiles(sizes: Mapping[str, int] | pd.Series | str | os.PathLike[str], width: int) -> pd.DataFrame:
    """Cut chromosomes into tiles. The last tile of each may be shorter.

    Parameters
    ----------
    sizes
        Each chromosome's length, or the path of a `chrom.sizes` or `.fai` file.
    width
        The bases in a tile.

    Examples
    --------
    >>> import cellpipes
    >>> cellpipes.regions.tiles({"chr1": 1200}, 500).index.tolist()
    ['chr1:0-500', 'chr1:500-1000', 'chr1:1000-1200']
    """
    return genome.tiles(sizes, width)


def genes(
    gtf: str | os.PathLike[str],
    *,
    upstream: int = 2000,
    biotypes: str | Collection[str] | None = "protein_coding",
    max_length: int | None = 500_000,
) -> pd.DataFrame:
    r"""Return each gene's body and the bases upstream of it, as Signac's `GeneActivity` counts them.

    The index has the genes' names, with `-1`, `-2` and so on after those that repeat. The other columns are
    `strand`, `gene_id`, and `genome` if the file's header names a well-known one.

    Parameters
    ----------
    gtf
        The path or URL of a GTF or GFF3 file, plain or gzipped.
    upstream
        The bases to add before each gene's start, which on the minus strand is its higher end.
    biotypes
        The kinds of gene to keep, or None for all. A file that gives no biotypes keeps all.
    max_length
        Longer genes are left out, unless this is None.

    Examples
    --------
    >>> import pathlib, tempfile, cellpipes
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "genes.gtf")
    ...     _ = path.write_text('1\t.\tgene\t5001\t6000\t.\t+\t.\tgene_id "G1"; gene_name "CD4";')
    ...     cellpipes.regions.genes(path)
        chrom  start   end strand gene_id
    CD4     1   3000  6000      +      G1
    """
    return genome.genes(Location(gtf), upstream, biotypes, max_length)
