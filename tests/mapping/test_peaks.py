"""Samples that called their own peaks: `open(peaks=)` and `map_regions`."""

import numpy as np
import pandas as pd
import pytest

import cellpipes
from cellpipes._catalog.naming import NameLists
from tests.catalog.samples import fingerprint, read, to_array
from tests.mapping.samples import overlap_table, own_peaks, with_features, write_arc

# The second sample spells its chromosomes as Ensembl does.
PEAKS = [own_peaks(0), own_peaks(1, prefix=""), own_peaks(2)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three runs' paths, and their counts of genes and of peaks."""
    paths = [tmp_path_factory.mktemp("run") / "filtered_feature_bc_matrix.h5" for _ in PEAKS]
    genomes = ["GRCh38", "hg38", "GRCh38-2020-A"]
    written = [write_arc(path, PEAKS[i], i, genomes[i]) for i, path in enumerate(paths)]
    return paths, *zip(*written, strict=True)


def check_mapped(cells, values, regions, key="atac"):
    tables = [overlap_table(peaks, regions) for peaks in PEAKS]
    np.testing.assert_array_equal(read(cells, key), np.vstack(list(map(np.matmul, values, tables))))
    np.testing.assert_array_equal(cells.measured[key], [each.any(axis=0) for each in tables])


@pytest.mark.parametrize("join", [None, "inner", "outer"])
def test_peaks_that_only_overlap_are_refused(runs, join):
    with pytest.raises(ValueError, match=r"own peaks: \d+ are equal.*as 'chr1:.*' and '1:.*peaks=\"merge\""):
        cellpipes.open(runs[0], join=join)
    np.testing.assert_array_equal(read(cellpipes.open(runs[0], matrices="rna"), "rna"), np.vstack(runs[1]))


def test_peaks_beside_genes_in_one_matrix_are_refused_too():
    samples = [with_features(["CD4", "CD8A", *peaks]) for peaks in PEAKS]
    with pytest.raises(ValueError, match="own peaks"):
        cellpipes.open(samples, join="inner")
    with pytest.raises(ValueError, match=r"has 'CD4', 'CD8A'.*\.select\(\)"):
        cellpipes.open(samples, peaks="merge")


def test_subsets_of_one_list_join_by_position_and_other_names_by_name():
    peaks = PEAKS[0]
    respelled = [name.removeprefix("chr").replace(":", "-") for name in peaks]
    first, second = with_features(peaks[:30]), with_features(respelled[10:], seed=1)
    cells = cellpipes.open([first, second], join="inner")
    assert list(cells.var["X"].index) == peaks[10:30]
    np.testing.assert_array_equal(read(cells), np.r_[to_array(first.X)[:, 10:], to_array(second.X)[:, :20]])
    assert list(cellpipes.open([with_features(peaks), with_features(respelled)]).var["X"].index) == peaks
    small_rnas = [with_features(["hsa-mir-1-3", "x"]), with_features(["x", "hsa-mir-1-2"])]
    assert len(cellpipes.open(small_rnas, join="outer").var["X"]) == 3


@pytest.fixture(scope="module")
def by_name(runs):
    with pytest.warns(UserWarning, match="no feature in common"):
        return cellpipes.open(runs[0], peaks="exact", join="outer")


def test_exact_matches_by_name(by_name):
    assert set(by_name.var["atac"].index) == set().union(*PEAKS)


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_merged_peaks(runs, join):
    cells, merged = cellpipes.open(runs[0], peaks="merge", join=join), cellpipes.regions.merge(*PEAKS).index
    in_all = np.all([overlap_table(peaks, merged).any(axis=0) for peaks in PEAKS], axis=0)
    assert 0 < in_all.sum() < len(merged)
    assert list(cells.var["atac"].index) == list(merged[in_all] if join == "inner" else merged)
    check_mapped(cells, runs[2], cells.var["atac"].index)
    np.testing.assert_array_equal(read(cells, "rna"), np.vstack(runs[1]))


def test_merged_peaks_need_a_join_or_fragments(runs):
    with pytest.raises(ValueError, match=r'join="outer".*fragments=True'):
        cellpipes.open(runs[0], peaks="merge")


@pytest.mark.parametrize("width", [150, 2500])
def test_regions_at_open_and_afterwards(runs, by_name, width):
    tiles = cellpipes.regions.tiles({"X": 9000, "chr1": 20000, "chrY": 1000}, width)
    check_mapped(cellpipes.open(runs[0], peaks=tiles), runs[2], tiles.index)
    check_mapped(by_name.map_regions("atac", tiles, out="tiles"), runs[2], tiles.index, "tiles")


def test_regions_of_one_name_and_two_places_differ_in_a_checkpoint(runs):
    regions = [pd.DataFrame({"chrom": "1", "start": 0, "end": end}, ["site"]) for end in (3000, 9000)]
    one, other = (fingerprint(cellpipes.open(runs[0], peaks=each)) for each in regions)
    assert one["matrix atac"] != other["matrix atac"]


def test_only_regions_must_have_one_place_for_a_name(runs):
    regions = [pd.DataFrame({"chrom": "1", "start": 0, "end": end}, ["CD4"]) for end in (3000, 9000)]
    with pytest.raises(ValueError, match=r"'CD4' is 1:0-3000 in 'atac' of part 0.*but 1:0-9000 in"):
        cellpipes.concat([cellpipes.open(runs[0][0]).map_regions("atac", each) for each in regions])
    genes = [with_features(["CD4"], gene_ids="E1", **each.to_dict("list")) for each in regions]
    assert list(cellpipes.open(genes).var["X"].index) == ["CD4"]


def test_gene_activity(runs, tmp_path):
    line = '{}\t.\tgene\t{}\t{}\t.\t{}\t.\tgene_id "{name}"; gene_type "protein_coding";\n'
    genes = {"A": ("1", 4001, 7000, "+"), "B": ("1", 6001, 8000, "-"), "C": ("Y", 1, 100, "+")}
    text = "".join(line.format(*place, name=name) for name, place in genes.items())
    (path := tmp_path / "genes.gtf").write_text(text)
    cells = cellpipes.open(runs[0][0]).map_regions("atac", cellpipes.regions.genes(path), out="activity")
    expected = runs[2][0] @ overlap_table(PEAKS[0], ["1:2000-7000", "1:6000-10000", "Y:0-100"])
    np.testing.assert_array_equal(read(cells, "activity"), expected)
    assert cells.measured["activity"].tolist() == [[True, True, False]]
    np.testing.assert_array_equal(read(cells, "atac"), runs[2][0])
    # Regions that have names of their own are found by their var.
    again = cells.map_regions("activity", "chr1:0-3000")
    np.testing.assert_array_equal(read(again, "activity"), expected[:, :1])
    path.write_text("#!genome-build GRCh37.p13\n" + text)
    with pytest.raises(ValueError, match="genome 'GRCh38' and the table of regions is on 'GRCh37'"):
        cells.map_regions("atac", cellpipes.regions.genes(path))


@pytest.mark.parametrize("peaks", [None, "merge", ["chr1:0-5000"]], ids=str)
def test_other_genomes_and_chromosomes_are_refused(runs, tmp_path, peaks):
    write_arc(mouse := tmp_path / "mouse.h5", PEAKS[0], 0, "mm10")
    with pytest.raises(ValueError, match=r"on the genome 'GRCh38' and .*mouse.h5.* is on 'mm10'"):
        cellpipes.open([runs[0][0], mouse], peaks=peaks, join="outer")
    write_arc(other := tmp_path / "other.h5", ["NC_000001.11:1000-1500"], 0)
    with pytest.raises(ValueError, match="no chromosome in common") as caught:
        cellpipes.open([runs[0][0], other], peaks=peaks, join="outer")
    assert all(part in str(caught.value) for part in ("'chr1'", "'NC_000001.11'", "other.h5"))


def test_features_that_are_no_intervals(runs):
    with pytest.raises(ValueError, match="no matrix has them: 'rna' has 'G0'"):
        cellpipes.open(runs[0], matrices="rna", peaks="merge")
    with pytest.raises(ValueError, match="needs the features of 'rna' to be intervals"):
        cellpipes.open(runs[0][0]).map_regions("rna", PEAKS[0])
    with pytest.raises(FileNotFoundError, match='peaks= takes "merge"'):
        cellpipes.open(runs[0], peaks="union")


def test_a_long_list_is_merged_or_refused_without_holding_its_names(tmp_path, monkeypatch):
    def peaks_of(sample):
        return [f"chr{i % 2 + 1}:{1000 * i + sample}-{1000 * i + 500 + sample}" for i in range(10)]

    held, code = set(), NameLists._code
    monkeypatch.setattr(NameLists, "_code", lambda lists, names: held.update(names) or code(lists, names))
    paths = [tmp_path / f"{sample}.h5" for sample in range(18)]
    values = np.vstack([write_arc(path, peaks_of(sample), sample)[1] for sample, path in enumerate(paths)])
    cells, order = cellpipes.open(paths, peaks="merge"), np.r_[0:10:2, 1:10:2]
    assert cells.var["atac"].index.tolist() == [f"chr{i % 2 + 1}:{1000 * i}-{1000 * i + 517}" for i in order]
    np.testing.assert_array_equal(read(cells, "atac"), values[:, order])
    assert held == {"G0", "G1", "G2"}
    with pytest.raises(ValueError, match="each have their own peaks"):
        cellpipes.open(paths)
    assert held.isdisjoint(peaks_of(17))


@pytest.mark.parametrize("names", [["s1_peak_1", "s1_peak_2"], ["0", "1"]])
def test_numbered_peaks_are_matched_by_their_positions(names):
    a, b = (
        with_features(names, seed=seed, chrom="chr1", start=starts, end=np.add(starts, 500))
        for seed, starts in enumerate([[0, 1000], [1100, 2000]])
    )
    with pytest.raises(ValueError, match="each have their own peaks"):
        cellpipes.open([a, b])
    for cells in (
        cellpipes.open([a, b], peaks="merge", join="inner"),
        cellpipes.concat([cellpipes.open(a), cellpipes.open(b)], peaks=["chr1:1000-1600"]),
    ):
        assert cells.var["X"].index.tolist() == ["chr1:1000-1600"]
        np.testing.assert_array_equal(read(cells), np.vstack([a.X[:, 1].toarray(), b.X[:, 0].toarray()]))
    for cells in (cellpipes.open([a, a]), cellpipes.open([a, b], peaks="exact")):
        assert cells.var["X"].index.tolist() == names
