"""Count a file's fragments into regions, in memory that does not grow with the file.

Each block of lines gives hits, which are sorted and set aside in a nameless file. They are then summed for
one band of the matrix at a time.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cellpipes._formats.barcodes import SUFFIX, why_suffix_counts
from cellpipes._formats.fragments.text import FragmentsFile
from cellpipes._formats.regions.intervals import POSITION_LIMIT, chromosome_key, require_shared_chromosome
from cellpipes._kernels.fragments import find_hits, link_regions
from cellpipes._runtime.threads import raise_if_closed
from cellpipes._types import Array, Rows

# Hits that are summed at once. With their scratch arrays, they take about 40 MB.
BAND_HITS = 1 << 20
# The matrix is cut into this many strips, of which a band takes at least one.
_STRIPS = 1024


class _Way(NamedTuple):
    # Where a fragment's second end is, from its `end`. Cell Ranger takes `end` itself, and SnapATAC2 the
    # last base.
    shift: int
    # The least and the most that it adds to a region which it overlaps.
    bounds: tuple[int, int]


_WAYS = {"cut_sites": _Way(0, (0, 2)), "fragment": _Way(-1, (1, 1)), "paired-insertion": _Way(-1, (0, 1))}


class RegionIndex:
    """Regions in the form that the kernel searches, with the chromosomes laid end to end."""

    def __init__(self, regions: pd.DataFrame) -> None:
        codes, spellings = pd.factorize(regions["chrom"].to_numpy(object))
        self.chromosomes: list[str] = spellings.tolist()
        keys = dict.fromkeys(map(chromosome_key, self.chromosomes))
        self._numbers = {key: number for number, key in enumerate(keys)}
        offsets = self.offsets(self.chromosomes)[codes]
        lefts, rights = (offsets + regions[side].to_numpy(np.int64) for side in ("start", "end"))
        self.digest = hashlib.sha256(b"".join([repr(list(keys)).encode(), lefts, rights])).hexdigest()
        self.width, self._order = len(regions), np.argsort(lefts, kind="stable")
        self._sides = lefts[self._order], rights[self._order]

    def offsets(self, chromosomes: list[str]) -> Rows:
        """Return where each chromosome starts. One with no region comes after all that have some."""
        numbers = [self._numbers.get(chromosome_key(name), len(self._numbers)) for name in chromosomes]
        return np.array(numbers, np.int64) * POSITION_LIMIT

    def table(self) -> Rows:
        """Return the `regions` of `find_hits`."""
        further = np.empty(self.width, np.int64)
        link_regions(self._sides[1], further)
        return np.stack([*self._sides, further, self._order], axis=1)


class _Found(NamedTuple):
    """What one block of lines gave."""

    hits: Rows
    # For each fragment of a cell: the number of its barcode's spelling, and whether it has a hit.
    spellings: Rows
    adds: Array
    chromosomes: list[str]
    barcode: str


class Counting(AbstractContextManager["Counting"]):
    """The counts of one file. Within its block, `read` finds them, and `entries` then gives them."""

    def __init__(self, file: FragmentsFile, regions: RegionIndex, barcodes: Array, way: str) -> None:
        self._file, self._regions, self._barcodes, self._way = file, regions, barcodes, _WAYS[way]
        self._strip_edges = np.arange(_STRIPS + 1) * 2 * -(-len(barcodes) * regions.width // _STRIPS)
        self._runs = tempfile.TemporaryFile()  # noqa: SIM115
        # For each block: where its hits start in that file, and where each strip starts among them.
        self._run_edges: list[tuple[int, Array]] = []
        self.n_hits = 0

    def __exit__(self, *_: object) -> None:
        self._runs.close()

    def read(self) -> Rows:
        """Return two rows: each cell's number of fragments, and the number of those that add to a region."""
        own, n_cells = self._barcodes.tolist(), len(self._barcodes)
        respelled = [name.removesuffix(SUFFIX) if name.endswith(SUFFIX) else name + SUFFIX for name in own]
        table = self._regions.table()
        find = partial(self._find, pa.array([*own, *respelled], pa.string()), table, table[:, 0].copy())
        totals, barcode = np.zeros((2, 2 * n_cells), np.int64), ""
        chromosomes: dict[str, None] = {}
        for found in self._file.map_blocks(find):
            self._run_edges.append(
                (self.n_hits, found.hits.searchsorted(self._strip_edges).astype(np.uint32))
            )
            self._runs.write(found.hits.data)
            self.n_hits += len(found.hits)
            totals[0] += np.bincount(found.spellings, minlength=2 * n_cells)
            totals[1] += np.bincount(found.spellings[found.adds], minlength=2 * n_cells)
            chromosomes |= dict.fromkeys(found.chromosomes)
            barcode = barcode or found.barcode
        self._runs.flush()
        require_shared_chromosome(chromosomes, self._file.name, self._regions.chromosomes, "the regions")
        self._check_barcodes(totals[0, :n_cells], totals[0, n_cells:], barcode)
        return totals[:, :n_cells] + totals[:, n_cells:]

    def _find(self, spellings: pa.Array, table: Rows, lefts: Rows, block: pa.RecordBatch) -> _Found:
        numbers = pc.index_in(block["barcode"], spellings).fill_null(-1).to_numpy()
        kept = np.flatnonzero(numbers >= 0)
        numbers, chromosomes = numbers[kept].astype(np.int64), block["chrom"].dictionary.to_pylist()
        offsets = self._regions.offsets(chromosomes)[block["chrom"].indices.to_numpy()[kept]]
        firsts = offsets + block["start"].to_numpy()[kept]
        lasts = offsets + block["end"].to_numpy()[kept] + self._way.shift
        fragments = numbers % len(self._barcodes), firsts, lasts, lefts.searchsorted(lasts, side="right")
        hits, adds, bounds = (
            np.empty(2 * len(kept), np.int64),
            np.empty(len(kept), bool),
            np.array(self._way.bounds),
        )
        while (count := find_hits(*fragments, table, bounds, hits, adds)) > len(hits):
            hits = np.empty(count, np.int64)
        return _Found(np.sort(hits[:count]), numbers, adds, chromosomes, block["barcode"][0].as_py())

    def _check_barcodes(self, exact: Rows, respelled: Rows, in_file: str) -> None:
        """Check the fragments that each cell got under its own spelling, and under the other."""
        examples = f"{self._file.name} has barcodes such as {in_file!r}, and the cells {self._barcodes[0]!r}."
        if not (exact.any() or respelled.any()):
            raise ValueError(f"There is no barcode in common: {examples} Check that both are of one sample.")
        if respelled.any():
            sides = self._barcodes, self._file.barcodes()
            merges = any(len({name.removesuffix(SUFFIX) for name in side}) < len(side) for side in sides)
            if note := why_suffix_counts(sides, merges_cells=merges):
                raise ValueError(examples + note)

    def entries(self) -> Iterator[tuple[Rows, Rows]]:
        """Yield the non-zeros in order, in pieces: their places in the flattened matrix, and their values."""
        before = sum((edges for _, edges in self._run_edges), np.zeros(_STRIPS + 1, np.int64))
        cuts = np.unique([*before.searchsorted(np.arange(0, self.n_hits, BAND_HITS)), _STRIPS])
        for top, bottom in pairwise(cuts.tolist()):
            raise_if_closed()
            hits, at = np.empty(before[bottom] - before[top], np.int64), 0
            for start, edges in self._run_edges:
                first, length = start + int(edges[top]), int(edges[bottom] - edges[top])
                hits[at : at + length] = np.frombuffer(
                    os.pread(self._runs.fileno(), 8 * length, 8 * first), np.int64
                )
                at += length
            hits.sort()
            places = hits >> 1
            firsts = np.flatnonzero(np.diff(places, prepend=-1))
            yield places[firsts], np.add.reduceat((hits & 1) + 1, firsts)
