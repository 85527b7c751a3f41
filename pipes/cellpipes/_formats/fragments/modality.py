"""A fragments file as a modality, whose matrix and obs columns are counted when a value is first needed."""

from __future__ import annotations

import errno
import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.contract import Dataset, Element, Modality
from cellpipes._formats.fragments import Fragments
from cellpipes._formats.fragments.counting import Counting, RegionIndex
from cellpipes._formats.fragments.text import FragmentsFile
from cellpipes._formats.regions.inputs import as_regions
from cellpipes._formats.regions.intervals import genomes_of, require_one_genome, well_known
from cellpipes._formats.tables import ALL_ROWS, FrameTable, Table
from cellpipes._io.local import LocalFile
from cellpipes._io.location import Location, is_location
from cellpipes._matrix import checks
from cellpipes._matrix.arrays import Header, PlainArray
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans
from cellpipes._matrix.readers import StoredCSR
from cellpipes._plan.profile import ReadProfile
from cellpipes._runtime.shared_file import SharedFile
from cellpipes._types import Allocate, Array, Rows

# Stands for a cell's number of non-zeros. That can decide the order, which must not depend on the counting.
_USUAL_VALUES = 8000
_INT32 = np.dtype(np.int32)


class SharedRegions:
    """Checked regions, prepared once for all the samples that are counted into them."""

    def __init__(self, frame: pd.DataFrame, name: str = "the regions") -> None:
        checks.check_counts("The regions", features=len(frame))
        self.var, self.index = FrameTable(frame, name), RegionIndex(frame)
        self.genomes = well_known(genomes_of(frame))


def read(source: Fragments) -> Dataset:
    frame, file = as_regions(source.regions), FragmentsFile(Location(source.path))
    regions = SharedRegions(frame, f"the regions of {file.name}")
    barcodes = file.barcodes() if source.barcodes is None else source.barcodes
    atac = counted(file, regions, barcodes, source.count)
    return Dataset(file.name, {"atac": atac}, format="fragments", paths=(file.name,))


def counted(
    file: FragmentsFile,
    regions: SharedRegions,
    barcodes: Iterable[str],
    way: str,
    genomes: Iterable[object] = (),
) -> Modality:
    """Return the modality. `genomes` are what else is known of the file's reference."""
    known = well_known([file.reference, *genomes])
    require_one_genome([(file.name, known), ("the table of regions", regions.genomes)])
    matrix = FragmentCounts(file, regions.index, _checked_barcodes(barcodes, file.name), way)
    # Genes keep their names where their places differ, so a checkpoint must hold the places too.
    element = Element(matrix, regions.var, revision=f"{way} {regions.index.digest}")
    return Modality(FragmentCells(matrix, known), regions.var, {"X": element}, name=file.name)


def _checked_barcodes(given: Iterable[str], name: str) -> Array:
    is_list = isinstance(given, Iterable) and not isinstance(given, Mapping | set | frozenset | pd.DataFrame)
    barcodes = list(given) if is_list and not is_location(given) else [None]
    if not all(isinstance(barcode, str) for barcode in barcodes):
        raise TypeError("barcodes= takes a list of strings, such as cells.obs.index or adata.obs_names.")
    index = pd.Index(barcodes, dtype=object)
    if index.empty:
        raise ValueError(f"There are no cells to count in {name}: the list of barcodes is empty.")
    if index.has_duplicates:
        raise ValueError(
            f"The cells to count in {name} repeat the barcodes {listing(index[index.duplicated()], 3)}. Give "
            "each sample its own Fragments."
        )
    return np.asarray(index)


class FragmentCounts(RowReader):
    """The counts lie in a record of a shared file, which the first thread or worker that needs them writes.

    That record has each cell's two totals, the indptr, and the position of the values, all as int64. The
    column numbers follow, and then the values.
    """

    dtype, is_sparse, encoding = _INT32, True, "fragments"

    def __init__(self, file: FragmentsFile, regions: RegionIndex, barcodes: Array, way: str) -> None:
        self.name, self.shape = file.name, (len(barcodes), regions.width)
        self.barcodes, self._file, self._regions, self._way = barcodes, file, regions, way
        n_values = min(regions.width, _USUAL_VALUES)
        self.stored_values = n_values * len(barcodes)
        self.read_profile = ReadProfile(len(barcodes), 8.0 * n_values)
        self._recipe = hashlib.sha256("\0".join([way, regions.digest, *barcodes]).encode()).hexdigest()
        # With no version, nothing shows that another source of this name has the same content.
        origin = file.name, file.version or np.random.default_rng().bytes(16), self._recipe
        self._key = hashlib.sha256(repr(origin).encode()).digest()
        self._shared = SharedFile.empty()
        self._found: tuple[StoredCSR, Rows] | None = None
        self._refusal: str | None = None
        # Where a cache folder keeps the totals.
        self._totals_path: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": None}

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        return self._counted()[0].read(rows, allocate)

    def row_sizes(self, rows: Rows) -> Rows:
        return self._counted()[0].row_sizes(rows)

    def will_need(self, rows: Rows) -> None:
        if self._found is not None:
            self._found[0].will_need(rows)

    @property
    def is_uncounted(self) -> bool:  # type: ignore[override]
        return self._found is None

    def provenance(self) -> Provenance | None:
        return None if self._file.version is None else [(self.name, self._file.version), ("", self._recipe)]

    def cached_in(self, folder: Path) -> None:
        if self._file.version is not None:
            self._totals_path = folder / f"cellpipes-{self._key.hex()[:32]}.totals"
            if self._found is not None:
                self._save_totals(self._found[1])

    def totals(self) -> Rows:
        """Return two rows: each cell's number of fragments, and the number of those that add to a region."""
        if self._found is None and self._totals_path is not None:
            with suppress(OSError):
                saved = self._totals_path.read_bytes()
                if saved[:32] == hashlib.sha256(saved[32:]).digest():
                    return np.frombuffer(saved, np.int64, offset=32).reshape(2, -1)
        return self._counted()[1]

    def _save_totals(self, totals: Rows) -> None:
        if self._totals_path is not None:
            with suppress(OSError):  # A folder that cannot be written to still serves its matrices.
                self._totals_path.parent.mkdir(parents=True, exist_ok=True)
                self._totals_path.write_bytes(hashlib.sha256(totals.data).digest() + totals.tobytes())

    def _counted(self) -> tuple[StoredCSR, Rows]:
        if self._found is None:
            start, n_cells = self._shared.record(self._key, self._fill), self.shape[0]
            file = _RecordsFile(self._shared, self.name)
            head = file.read_many([start], [8 * (3 * n_cells + 2)])[0].view(np.int64)
            indptr, size = head[2 * n_cells : -1], int(head[-2])
            indices, data = (
                PlainArray(Header(self.name, (size,), _INT32, (max(1, size),)), file, np.array([place]))
                for place in (start + head.nbytes, head[-1])
            )
            totals = head[: 2 * n_cells].reshape(2, -1)
            self._found = StoredCSR(self.name, self.shape, indptr, indices, data), totals
            self._save_totals(totals)
        return self._found

    def _fill(self, start: int) -> int:
        # Each waiting thread would otherwise read a bad file again, for minutes, to raise the same error.
        if self._refusal is not None:
            raise ValueError(self._refusal)
        try:
            with Counting(self._file, self._regions, self.barcodes, self._way) as counting:
                return self._write(counting, start)
        except ValueError as error:
            self._refusal = str(error)
            raise
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.add_note(
                    f"Counting {self.name} needs more room in {tempfile.gettempdir()}. Set TMPDIR."
                )
            raise

    def _write(self, counting: Counting, start: int) -> int:
        totals, (n_cells, width) = counting.read(), self.shape
        indices_at = start + 8 * (3 * n_cells + 2)
        data_at = indices_at + 4 * counting.n_hits  # What is left unwritten takes no room on the disk.
        indptr, size = np.zeros(n_cells + 1, np.int64), 0
        for places, values in counting.entries():
            rows, columns = np.divmod(places, width)
            self._shared.write(columns.astype(_INT32), indices_at + 4 * size)
            self._shared.write(values.astype(_INT32), data_at + 4 * size)
            indptr[1:] += np.bincount(rows, minlength=n_cells)
            size += len(places)
        self._shared.write(np.concatenate([*totals, indptr.cumsum(), [data_at]]), start)
        return data_at + 4 * size


class _RecordsFile(LocalFile):
    """A shared file as stored arrays read it. It has no path, and its records never change."""

    def __init__(self, shared: SharedFile, name: str) -> None:
        self._shared, self.name, self.size = shared, f"The temporary counts of {name}", shared.size
        self.version = self._advice = None

    def check(self) -> None:
        pass

    def borrow(self) -> int:
        return self._shared.descriptor

    def give_back(self, descriptor: int) -> None:
        pass

    def map_for(self, descriptor: int, n_runs: int) -> None:
        """Take no map, which would outlast the cells and keep their counts on the disk."""


class FragmentCells(Table):
    """The obs of a fragments file. Its barcodes are known without counting."""

    def __init__(self, matrix: FragmentCounts, genomes: list[str]) -> None:
        self._matrix, self.name, self.n_rows, self.genomes = matrix, matrix.name, matrix.shape[0], genomes
        self.columns = ["n_fragments", "share_in_regions"]

    def names(self, rows: slice = ALL_ROWS) -> Array:
        return self._matrix.barcodes[rows]

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        n_fragments, n_inside = (pd.Series(each[rows], copy=True) for each in self._matrix.totals())
        return n_fragments if name == "n_fragments" else n_inside / n_fragments
