"""`formats.Fragments` against a plain count, and against Cell Ranger's own."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import cellpipes
from cellpipes._formats.fragments.counting import Counting
from cellpipes.formats import Fragments
from tests.catalog.fragments import CELLS, added, as_text, counted, random_fragments, random_regions, write
from tests.catalog.samples import make, quietly, read

FRAGMENTS, REGIONS = random_fragments(), random_regions()
TEXT, EXPECTED = as_text(FRAGMENTS), counted(FRAGMENTS, REGIONS, CELLS)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("cellpipes._formats.fragments.text.BLOCK_BYTES", 700)
    monkeypatch.setattr("cellpipes._formats.fragments.counting.BAND_HITS", 50)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "fragments.tsv", TEXT)


def opened(path, regions=REGIONS, barcodes=CELLS, **options):
    return cellpipes.open(Fragments(path, regions, barcodes=barcodes, **options))


def spoil(path):
    """Damage a line far from the start, in a way that the file's size and time do not show."""
    status, text = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.seek(text.index(b"\t", len(text) // 2))
        file.write(b" ")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", ["cut_sites", "fragment", "paired-insertion"])
def test_the_three_ways_of_counting(tmp_path, small_pieces, count, seed):
    fragments, regions = random_fragments(seed=seed), random_regions(seed=seed)
    cells = opened(write(tmp_path / "f.bgz", as_text(fragments)), regions, count=count)
    np.testing.assert_array_equal(read(cells, "atac"), counted(fragments, regions, CELLS, count))
    assert list(cells.var["atac"].index) == list(regions.index)
    adds = pd.Series(added(fragments, regions, count).any(axis=1)).groupby(fragments["barcode"])
    assert cells.obs["n_fragments"].tolist() == adds.size().reindex(CELLS, fill_value=0).tolist()
    np.testing.assert_allclose(cells.obs["share_in_regions"], adds.mean().reindex(CELLS))


HEADER = b"# id=run\n#\n# primary_contig=chr1\tx\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("four.tsv", as_text(FRAGMENTS.iloc[:, :4])),
        ("five.gz", HEADER + as_text(FRAGMENTS.iloc[:, :5].sort_values(["chrom", "start"]))),
        ("by_barcode.bgz", as_text(FRAGMENTS.sort_values("barcode"))),
        ("windows.tsv", b"\xef\xbb\xbf" + (HEADER + as_text(FRAGMENTS.iloc[:, :4])).replace(b"\n", b"\r\n")),
        ("no_last_newline.tsv", as_text(FRAGMENTS.iloc[:, :4]).strip()),
        ("titles.tsv", FRAGMENTS.to_csv(sep="\t", index=False).encode()),
        ("joined.gz", as_text(FRAGMENTS[:99]) + b"\n" + HEADER * 50 + as_text(FRAGMENTS[99:]) + b"\n" * 999),
        ("ensembl.tsv", TEXT.replace(b"chrM", b"MT").replace(b"chr", b"")),
        ("padded.tsv", as_text(FRAGMENTS.iloc[:, :4]).replace(b"\t", b" \t ").replace(b"\n", b" \n")),
        ("no_suffix.tsv", TEXT.replace(b"-1\t", b"\t")),
    ],
)
def test_files_as_tools_write_them(tmp_path, small_pieces, name, text):
    np.testing.assert_array_equal(read(opened(write(tmp_path / name, text)), "atac"), EXPECTED)


def test_many_cells(tmp_path, small_pieces):
    barcodes = [f"cell{i}" for i in range(300)]
    fragments = FRAGMENTS.assign(barcode=np.resize(barcodes[::-1], len(FRAGMENTS)))
    cells = opened(write(tmp_path / "f.gz", as_text(fragments)), barcodes=barcodes)
    np.testing.assert_array_equal(read(cells, "atac"), counted(fragments, REGIONS, barcodes))


def test_regions_as_names_and_as_a_bed_file(path, tmp_path):
    regions = REGIONS.drop_duplicates()
    names = [f"{chrom}-{start}-{end}" for chrom, start, end in regions.to_numpy()]
    for given in (names, write(tmp_path / "peaks.bed", as_text(regions))):
        np.testing.assert_array_equal(read(opened(path, given), "atac"), counted(FRAGMENTS, regions, CELLS))
    assert not read(opened(path, ["chr1:9000-9500"]), "atac").any()


def test_the_cells_are_those_of_the_other_modalities_or_else_all(path):
    rna, prot = make(CELLS[:2]), make([CELLS[2].removesuffix("-1"), CELLS[1]], "pq")
    cells = cellpipes.open({"peaks": Fragments(path, REGIONS), "rna": rna, "prot": prot}, obs="n_fragments")
    assert (list(cells.var), list(cells.obs.index)) == (["peaks", "rna", "prot"], ["CCG-1", "AAC-1", "TTA"])
    np.testing.assert_array_equal(read(cells, "peaks"), EXPECTED[:3])
    assert cells.fetch([0])["n_fragments"].item() == (FRAGMENTS["barcode"] == "CCG-1").sum()
    everyone, barcodes = opened(path, barcodes=None), sorted(set(FRAGMENTS["barcode"]))
    assert list(everyone.obs.index) == barcodes
    np.testing.assert_array_equal(read(everyone, "atac"), counted(FRAGMENTS, REGIONS, barcodes))


def test_cell_rangers_counts(shared_samples):
    """The file is a cut, which covers 121 peaks whole and some others in part."""
    with h5py.File(shared_samples / "muon_multiome/counts.h5mu") as file:
        expected, obs, var = (quietly(ad.io.read_elem, file["mod/atac"][key]) for key in ("X", "obs", "var"))
    found = read(opened(shared_samples / "muon_multiome/fragments.tsv.gz", var.index, obs.index), "atac")
    assert (found <= expected.toarray()).all()
    is_covered = found.any(axis=0)
    assert (is_covered.sum(), (found == expected.toarray()).all(axis=0)[is_covered].sum()) == (136, 121)


def test_nothing_is_counted_until_a_value_is_needed(path):
    spoil(path)
    cells = cellpipes.open({"rna": make(CELLS), "atac": Fragments(path, REGIONS)})
    pipe = cells.shuffle(seed=0).batch(2).log1p("atac")
    assert "log1p" in str(pipe)
    assert len(cells.qc("rna")) == 4
    with pytest.raises(ValueError, match="is not a fragment"):
        list(pipe)


def values_of(batches):
    return torch.cat([batch["atac"] for batch in batches]).numpy()


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
@pytest.mark.parametrize("host", ["ours", "torch"])
def test_workers_and_their_parent_share_one_count(path, method, host):
    cells = opened(path)
    pipe = cells.batch(1).densify()

    def by_workers():
        if host == "torch":
            return values_of(
                torch.utils.data.DataLoader(pipe, None, num_workers=2, multiprocessing_context=method)
            )
        with pipe.loader(workers=2, start_method=method) as loader:
            return values_of(loader)

    np.testing.assert_array_equal(by_workers(), EXPECTED)
    spoil(path)
    np.testing.assert_array_equal(by_workers(), EXPECTED)
    np.testing.assert_array_equal(values_of(pipe), EXPECTED)
    np.testing.assert_array_equal(read(pickle.loads(pickle.dumps(cells)), "atac"), EXPECTED)


def test_a_cache_folder_spares_a_later_run_the_file(path, tmp_path):
    obs = opened(path).obs
    opened(path).cache(tmp_path / "cache")
    other = opened(path, count="fragment").cache(tmp_path / "cache")
    np.testing.assert_array_equal(read(other, "atac"), counted(FRAGMENTS, REGIONS, CELLS, "fragment"))
    moved = REGIONS.assign(end=REGIONS["end"] + 7)
    other = opened(path, moved).cache(tmp_path / "cache")
    np.testing.assert_array_equal(read(other, "atac"), counted(FRAGMENTS, moved, CELLS))
    opened(path).batch().select("atac", ["r3"]).cache(tmp_path / "narrow")
    spoil(path)
    cells = opened(path)
    narrow = cells.batch().select("atac", ["r3"]).cache(tmp_path / "narrow")
    np.testing.assert_array_equal(values_of(narrow.densify()), EXPECTED[:, [3]])
    pd.testing.assert_frame_equal(cells.obs, obs)
    later = opened(path).cache(tmp_path / "cache")
    np.testing.assert_array_equal(read(later, "atac"), EXPECTED)
    pd.testing.assert_frame_equal(later.obs, obs)
    write(path, TEXT + TEXT)
    again = opened(path).cache(tmp_path / "cache")
    np.testing.assert_array_equal(read(again, "atac"), 2 * EXPECTED)
    assert again.obs["n_fragments"].equals(2 * obs["n_fragments"])


def test_a_team_divides_the_counting_for_a_cache_folder(tmp_path, monkeypatch):
    samples = [random_fragments(seed=seed) for seed in range(2)]
    paths = [write(tmp_path / f"{i}.tsv", as_text(each)) for i, each in enumerate(samples)]
    obs = pd.concat(opened(path).obs for path in paths)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # Workers that were forked later would share this process's counts.
        monkeypatch.setattr(Counting, "read", lambda _: pytest.fail("The caller counted too."))
        cells = cellpipes.open([Fragments(path, REGIONS, barcodes=CELLS) for path in paths])
        with cellpipes.parallel(pool):
            cached = cells.cache(tmp_path / "cache")
    expected = np.vstack([counted(each, REGIONS, CELLS) for each in samples])
    np.testing.assert_array_equal(read(cached, "atac"), expected)
    pd.testing.assert_frame_equal(cached.obs, obs)


def test_a_checkpoint_knows_how_the_fragments_were_counted(path):
    with opened(path).batch(2).loader() as loader:
        state = loader.state_dict()
    for other in (opened(path, count="fragment"), opened(path, REGIONS.assign(end=REGIONS["end"] + 1))):
        with other.batch(2).loader() as loader, pytest.raises(ValueError, match="revision"):
            loader.load_state_dict(state)


@pytest.mark.parametrize("side", ["chrom", "start", "end"])
@pytest.mark.parametrize("names", ["site{}", "chr1:{}-500"])
def test_regions_of_one_name_and_different_places_are_not_stacked(path, side, names):
    regions = (
        REGIONS[:9].set_axis([names.format(i) for i in range(9)]).assign(chrom="chr1", start=range(9), end=99)
    )
    moved = regions.copy()
    moved.loc[moved.index[4], side] = "chr2" if side == "chrom" else 50

    def stacks(second, **options):
        sources = [Fragments(path, each, barcodes=CELLS) for each in (regions, second)]
        yield lambda: cellpipes.open(sources, **options)
        yield lambda: cellpipes.concat(list(map(cellpipes.open, sources)), **options)

    for stack in (*stacks(moved), *stacks(moved[::-2], join="inner")):
        with pytest.raises(
            ValueError, match=r"4.*' is chr1:4-99 in .*fragments\.tsv.*, but chr.*peaks=\"exact"
        ):
            stack()
    for stack in stacks(moved, peaks="exact"):
        np.testing.assert_array_equal(read(stack(), "atac")[4:], counted(FRAGMENTS, moved, CELLS))
    for stack in stacks(regions[::-1].assign(chrom="1")):
        np.testing.assert_array_equal(read(stack(), "atac")[4:], counted(FRAGMENTS, regions, CELLS))


KILLED = """
import os, signal, sys, cellpipes
from cellpipes._formats.fragments.counting import Counting

def die(self):
    files = [os.readlink(entry) for entry in os.scandir("/proc/self/fd")]
    print(sum(file.startswith(tempfile.tempdir) for file in files), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

Counting.entries = die
cellpipes.open(cellpipes.formats.Fragments(sys.argv[1], ["chr1:0-300"])).obs
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="looks at open files in /proc")
def test_a_kill_leaves_nothing_behind(path, tmp_path, python):
    (scratch := tmp_path / "scratch").mkdir()
    setting = f"import tempfile; tempfile.tempdir = {str(scratch)!r}"
    done = python.run("-c", setting + KILLED, str(path))
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "2\n"), done.stderr
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    "line",
    [
        b"chr1\t5\t9",
        b"chr1\t5\t9\tAAC-1\t1",
        b"chr1\t1e+05\t100100\tAAC-1\t1\t+",
        b"chr1\t\t9\tAAC-1\t1\t+",
        b"chr1\t9\t5\tAAC-1\t1\t+",
        b"chr1\t-5\t9\tAAC-1\t1\t+",
        b"chr1\t5\t9\t\t1\t+",
        b"chr1 5 9 AAC-1 1 +",
        b"chr1\t5\t9\t\xff\t1\t+",
    ],
)
def test_a_malformed_line_is_named_by_its_number(tmp_path, small_pieces, line):
    lines = (HEADER + TEXT).split(b"\n")
    lines[100:100], lines[321:321] = [b"", b"# A comment"], [line]
    with pytest.raises(ValueError, match=r"Line 322 of .*f\.gz is not a fragment: 'chr1"):
        read(opened(write(tmp_path / "f.gz", b"\n".join(lines))), "atac")


def test_truncated_files(tmp_path):
    whole = write(tmp_path / "f.bgz", TEXT).read_bytes()
    for end in (len(whole) - 28, whole.index(b"\x1f\x8b\x08\x04", 100), len(whole) // 2):
        (tmp_path / "cut").write_bytes(whole[:end])
        with pytest.raises(ValueError, match="cut is truncated: it lacks the empty block"):
            opened(tmp_path / "cut")
    whole = write(tmp_path / "f.gz", TEXT * 9).read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-20])
    with pytest.raises(ValueError, match="cut is truncated or corrupt"):
        read(opened(tmp_path / "cut"), "atac")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"barcodes": ["s1_AAC"]},
            r"no barcode in common: .* such as '[ACGTN]+(-1)?', and the cells 's1_AAC'",
        ),
        ({"regions": ["NC_000001.11:5-90"]}, r"no chromosome in common: .*'(chr|GL).*'NC_000001.11'"),
        ({"barcodes": ["AAC", "CCG-2"]}, r"'AAC'. The suffix \"-1\" is not ignored, because .*'CCG-2'"),
        ({"barcodes": ["AAC-1", "AAC-1"]}, "repeat the barcodes 'AAC-1'"),
        ({"barcodes": []}, "no cells to count"),
        ({"barcodes": "barcodes.tsv"}, "takes a list of strings"),
        ({"count": "insertion"}, "count= must be one of 'cut_sites'"),
    ],
)
def test_arguments_that_do_not_fit(path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(opened(path, **options), "atac")


def test_other_files(tmp_path, path):
    with pytest.raises(ValueError, match="holds no fragments"):
        opened(write(tmp_path / "empty.gz", HEADER))
    with pytest.raises(ValueError, match=r"Line 1 of .*peaks\.bed is not a fragment"):
        opened(write(tmp_path / "peaks.bed", as_text(REGIONS)))
    with pytest.raises(IsADirectoryError, match="fragments=True"):
        opened(tmp_path)
    with pytest.raises(ValueError, match=r"formats\.Fragments\(path, regions\)"):
        cellpipes.open(path)
    cells = opened(path)
    write(path, TEXT + TEXT)
    with pytest.raises(OSError, match="has changed since it was opened"):
        read(cells, "atac")
