"""`fragments=True` on simulated runs of Cell Ranger ARC, each with its own peaks."""

import gzip
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import cellpipes
from cellpipes import simulate
from cellpipes.formats import Fragments
from tests.catalog.fragments import counted, read_fragments
from tests.catalog.samples import quietly, read
from tests.formats.servers import web

__all__ = ["web"]

MATRIX, FRAGMENTS = "filtered_feature_bc_matrix.h5", "atac_fragments.tsv.gz"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return simulate.arc(folder, 36, n_samples=2, n_rna_only=1, n_genes=20, n_peaks=30, peaks_per_cell=10)


@pytest.fixture
def runs(study, tmp_path):
    """The two folders with fragments, in a copy that may be changed."""
    return sorted(shutil.copytree(study, tmp_path / "runs").glob("*/outs"))[:2]


def matrix_of(outs):
    return quietly(sc.read_10x_h5, outs / MATRIX, gex_only=False)


def assert_counted(cells, study, regions):
    runs = sorted(study.glob("*/outs"))
    expected = [
        counted(read_fragments(outs / FRAGMENTS), regions, matrix_of(outs).obs_names) for outs in runs[:2]
    ]
    np.testing.assert_array_equal(read(cells, "atac"), np.vstack([*expected, np.zeros((12, len(regions)))]))
    np.testing.assert_array_equal(
        read(cells, "rna"), np.vstack([matrix_of(o).X[:, :20].toarray() for o in runs])
    )
    assert cells.present["atac"].tolist() == [True] * 24 + [False] * 12
    assert cells.measured["atac"].all(axis=1).tolist() == [True, True, False]


def test_merged_peaks(study):
    cells = cellpipes.open(study / "*/outs", peaks="merge", fragments=True, source="sample")
    paths = study.glob("*/outs/atac_peaks.bed")
    peaks = pd.concat(pd.read_csv(path, sep="\t", names=["chrom", "start", "end"]) for path in paths)
    # The simulated peaks overlap just where they are of one site.
    merged = peaks.groupby(["chrom", peaks["start"] // 5000]).agg({"start": "min", "end": "max"})
    merged = merged.reset_index("chrom")
    assert list(cells.var["atac"].index) == [f"{c}:{start}-{end}" for c, start, end in merged.to_numpy()]
    assert_counted(cells, study, merged)
    assert cells.obs["n_fragments"].notna().tolist() == cells.present["atac"].tolist()
    assert cells.obs["share_in_regions"].mean() == pytest.approx(0.75, abs=0.1)


def test_regions_that_overlap_are_counted_and_not_mapped_again(study):
    starts = np.arange(0, 20_000, 1500)
    regions = pd.DataFrame({"chrom": "chr2", "start": starts, "end": starts + 4000})
    cells = cellpipes.open(study / "*/outs", peaks=regions.assign(chrom="2"), fragments=True)
    assert_counted(cells, study, regions)


def test_a_runs_own_peaks_give_its_own_matrix(runs):
    expected = matrix_of(runs[0])[:, 20:]
    # As a download names them, and as Cell Ranger ATAC does.
    matrix = (runs[0] / MATRIX).rename(runs[0].parent / "pbmc_filtered_peak_bc_matrix.h5")
    (runs[0] / FRAGMENTS).rename(runs[0].parent / "pbmc_fragments.tsv.gz")
    for data in (matrix, runs[0].parent, {"atac": matrix}):
        cells = cellpipes.open(data, fragments=True)
        assert list(cells.var["atac"].index) == list(expected.var_names)
        np.testing.assert_array_equal(read(cells, "atac"), expected.X.toarray())
        assert "n_fragments" in cells.obs


def test_own_peaks_that_differ_are_still_refused(runs):
    with pytest.raises(ValueError, match="each have their own peaks"):
        cellpipes.open(runs, fragments=True, join="outer")


def test_sources_without_fragments(study, runs):
    (runs[1] / FRAGMENTS).unlink()
    with pytest.raises(FileNotFoundError, match=r"sample_1/outs has neither of 'atac_fragments\.tsv\.gz'"):
        cellpipes.open(runs, peaks="merge", fragments=True)
    with pytest.raises(ValueError, match="sample_2/outs has no peaks"):
        cellpipes.open(study / "sample_2/outs", fragments=True)
    with pytest.raises(ValueError, match=r"MuData is not one.*formats\.Fragments"):
        cellpipes.open(simulate.multiome(20, n_genes=10, n_peaks=10), fragments=True)
    with pytest.raises(TypeError, match="True or False"):
        cellpipes.open(runs[0], fragments=runs[0] / FRAGMENTS)


def test_matrices_on_different_genomes(runs):
    with h5py.File(runs[1] / MATRIX, "r+") as file:
        file["matrix/features/genome"][:] = b"mm10"
    for peaks in ("merge", ["chr1:0-9000"]):
        with pytest.raises(ValueError, match=r"sample_0.* genome 'GRCh38' and .*sample_1.* is on 'mm10'"):
            cellpipes.open(runs, peaks=peaks, fragments=True)


def test_fragments_on_different_genomes(runs):
    paths, names = [outs / FRAGMENTS for outs in runs], ["chr1:0-9000"]
    paths[1].write_bytes(
        gzip.compress(gzip.decompress(paths[1].read_bytes()).replace(b"GRCh38", b"cr-hg19-1.2"))
    )
    with pytest.raises(ValueError, match=r"genome 'GRCh38' and .* is on 'cr-hg19-1\.2'"):
        cellpipes.open([{"rna": outs, "atac": Fragments(outs / FRAGMENTS, names)} for outs in runs])
    regions = pd.DataFrame({"chrom": ["chr1"], "start": 0, "end": 9000, "genome": "hg38"})
    assert len(cellpipes.open(Fragments(paths[0], regions))) > 12
    with pytest.raises(ValueError, match=r"'cr-hg19-1\.2' and the table of regions is on 'hg38'"):
        cellpipes.open(Fragments(paths[1], regions))


def test_folders_on_a_web_server(runs, web, loopback_only):
    pytest.importorskip("aiohttp")
    local, remote = (
        cellpipes.open(data, peaks="merge", fragments=True) for data in (runs, map(web.url, runs))
    )
    np.testing.assert_array_equal(read(remote, "atac"), read(local, "atac"))
    assert remote.obs.equals(local.obs)
