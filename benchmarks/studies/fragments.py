"""Counting a fragments file into peaks, against SnapATAC2, and the memory for ten times the fragments."""

import gzip
import statistics
import time
from functools import partial
from pathlib import Path

import deflate
import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, vstack

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import Remote, in_fresh_process, peak_memory
from benchmarks.results import OURS, Row
from benchmarks.scale import Scale
from benchmarks.study import Study, seconds_of
from cellpipes import simulate

_PEER = "SnapATAC2"
# The two ways of counting that both have. The first is SnapATAC2's default, and is the one that is timed.
_WAYS = ("paired-insertion", "fragment")
_COPIES = 10


def run(data: Datasets) -> list[Row]:
    outs, tenfold = _generate(data)
    path, peaks = outs / "atac_fragments.tsv.gz", outs / "atac_peaks.bed"
    barcodes = pd.read_csv(outs.parents[1] / "cell_types.csv")["barcode"].tolist()
    their_seconds, theirs = in_fresh_process(partial(_by_snapatac2, path, peaks, barcodes))

    def check_and_time() -> float:
        for way, expected in zip(_WAYS, theirs, strict=True):
            if (_by_cellpipes(path, peaks, barcodes, way) != expected).nnz or not expected.nnz:
                raise AssertionError(f"The counts for {way!r} differ from those of {_PEER}.")
        action = partial(_by_cellpipes, path, peaks, barcodes, _WAYS[0])
        return statistics.median(seconds_of(action) for _ in range(min(data.scale.max_repeats, 3)))

    seconds = in_fresh_process(check_and_time)
    more_barcodes = [f"{barcode[:-1]}{copy + 1}" for copy in range(_COPIES) for barcode in barcodes]
    return [
        Row(OURS, speed=len(barcodes) / seconds, seconds=seconds, memory=_memory(path, peaks, barcodes)),
        Row(_PEER, speed=len(barcodes) / their_seconds, seconds=their_seconds),
        Row(f"{OURS}, ten times the fragments", memory=_memory(tenfold, peaks, more_barcodes)),
    ]


def _open(path: Path, peaks: Path, barcodes: list[str], way: str) -> cellpipes.Cells:
    return cellpipes.open(cellpipes.formats.Fragments(path, peaks, barcodes=barcodes, count=way))


def _by_cellpipes(path: Path, peaks: Path, barcodes: list[str], way: str) -> csr_matrix:
    return vstack([batch["atac"].to_scipy() for batch in _open(path, peaks, barcodes, way).batch()], "csr")


def _by_snapatac2(path: Path, peaks: Path, barcodes: list[str]) -> tuple[float, list[csr_matrix]]:
    """Return the time for the first way of counting, and the counts for each way."""
    import snapatac2

    sizes = pd.read_csv(peaks, sep="\t", header=None).groupby(0)[2].max() + 1_000_000
    start = time.perf_counter()
    imported = snapatac2.pp.import_fragments(
        path, sizes.to_dict(), whitelist=barcodes, sorted_by_barcode=False, min_num_fragments=0
    )
    count = partial(snapatac2.pp.make_peak_matrix, imported, peak_file=peaks)
    first = count(counting_strategy=_WAYS[0])
    seconds = time.perf_counter() - start
    return seconds, [
        each[barcodes].X.astype(np.float32) for each in (first, count(counting_strategy=_WAYS[1]))
    ]


def _memory(path: Path, peaks: Path, barcodes: list[str]) -> int:
    def count() -> None:
        _open(path, peaks, barcodes, _WAYS[0]).fetch([0])

    return peak_memory(partial(Remote, lambda: count), "__call__")


def _generate(data: Datasets) -> tuple[Path, Path]:
    outs = data.once("arc", partial(_write_run, data.scale)) / "sample_0" / "outs"
    return outs, data.once(
        "tenfold-fragments.tsv.gz", partial(_write_tenfold, outs / "atac_fragments.tsv.gz")
    )


def _write_run(scale: Scale, folder: Path) -> None:
    """At full scale, that is 2,000 cells with about ten million fragments and 100,000 peaks."""
    sites, per_cell = scale.peaks * 11 // 10, scale.peaks_per_cell * 2 // 5
    simulate.arc(folder, scale.cells // 10, n_samples=1, n_peaks=sites, peaks_per_cell=per_cell)


def _write_tenfold(source: Path, path: Path) -> None:
    """Give each copy cells of its own, as in an aggregated run, so that the matrix grows tenfold too."""
    with gzip.open(source) as lines, path.open("wb") as file:
        while text := lines.read(1 << 20) + lines.readline():
            for copy in range(_COPIES):
                file.write(deflate.gzip_compress(text.replace(b"-1\t", b"-%d\t" % (copy + 1)), 1))


STUDY = Study(
    "fragments",
    "Counting fragments into peaks",
    "A bgzip file with about ten million simulated fragments of 2,000 cells is counted into about 100,000 "
    "peaks, by paired insertions, and ends as a scipy matrix. cellpipes' time is the median of 3. SnapATAC2 "
    "runs `import_fragments` and `make_peak_matrix` once, in memory, with the cells as its whitelist. The "
    "counts must be equal, also by fragments. Memory is that of opening and counting, and the larger file "
    "has ten times the cells too.",
    run,
    _generate,
)
