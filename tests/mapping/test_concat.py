"""`cellpipes.concat` and `Cells.mask`."""

import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from tests.catalog.samples import column, labels, make, multi, presence_masks, quietly, read, save, to_array
from tests.mapping.samples import as_frame, measured_by_cell, overlap_table, own_peaks, with_features
from tests.stages.conftest import packed_device  # noqa: F401


def study(seed, genes, kinds, n_cells=30):
    adata = with_features(genes, n_cells, seed)
    adata.obs["kind"] = np.random.default_rng(seed).choice(kinds, n_cells)
    adata.obs["depth"] = np.arange(n_cells) + 100 * seed
    return adata


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, studies = (
        tmp_path_factory.mktemp("studies"),
        [study(0, "abc", ["T", "B"]), study(1, "dcb", ["NK", "T"])],
    )
    for number, adata in enumerate(studies):
        adata.write(folder / f"{number}.h5ad", compression="gzip")
    return sorted(folder.iterdir()), studies


def batches_of(pipe):
    return [{key: value.tolist() for key, value in batch.items()} for batch in pipe]


def test_whole_parts_are_like_a_list_of_files(files):
    paths, _ = files
    listed = cellpipes.open(paths, obs=["kind", "depth"], join="outer", source="file")
    parts = [cellpipes.open(path, obs=["kind", "depth"]) for path in paths]
    stacked = pickle.loads(pickle.dumps(cellpipes.concat(parts, join="outer", source="file")))
    pd.testing.assert_frame_equal(stacked.obs, listed.obs)
    np.testing.assert_array_equal(stacked.measured["X"], listed.measured["X"])
    assert batches_of(stacked.shuffle(0).batch(7).densify()) == batches_of(
        listed.shuffle(0).batch(7).densify()
    )


def test_parts_keep_what_was_done_to_them(files, tmp_path):
    paths, (first, second) = files
    other = second.copy()
    other.layers["counts"], other.X = other.X, None
    other.obs = other.obs.rename(columns={"kind": "celltype"})
    other.var_names = ["D.1", "C.1", "C.2"]
    ours = cellpipes.open(paths[0], obs="kind").subset("depth >= 10").assign(lab="x").cache(tmp_path)
    theirs = cellpipes.open(other, matrices={"X": "layers/counts"}, obs={"kind": "celltype"})
    theirs = theirs.map_features("X", lambda name: name[0].lower()).join(other.obs["depth"].rename("age"))
    cells = cellpipes.concat({"ours": ours, "theirs": theirs.subset([9, 2, 2])}, join="outer", source="study")

    x = as_frame(second).iloc[[9, 2, 2]]
    known = pd.concat([as_frame(first)[10:], pd.DataFrame({"d": x.d, "c": x.c + x.b})])
    for each in (cells, cells.cache(), cells.cache(tmp_path), cells.cache(tmp_path)):
        np.testing.assert_array_equal(read(each), known.fillna(0))
        np.testing.assert_array_equal(measured_by_cell(each), known.notna())
    assert list(cells.obs.index) == list(known.index)
    assert column(cells, "index").tolist() == list(range(23))
    assert labels(cells, "kind") == [*first.obs["kind"][10:], *second.obs["kind"].iloc[[9, 2, 2]]]
    assert labels(cells, "study") == ["ours"] * 20 + ["theirs"] * 3
    assert labels(cells, "lab") == ["x"] * 20 + [None] * 3
    np.testing.assert_array_equal(column(cells, "age"), [np.nan] * 20 + [109, 102, 102])
    np.testing.assert_allclose(cells.batch().statistics("X")["mean"], known.mean(), rtol=1e-6)
    assert list(cells.subset("study == 'theirs' and depth < 105").obs.index) == ["s1c2"] * 2


def test_a_stack_can_be_a_part(files):
    paths, studies = files
    inner = cellpipes.open(paths, join="outer").subset(slice(25, 35))
    cells = cellpipes.concat(
        [cellpipes.concat([inner, inner.subset([])]), cellpipes.open(make(genes="ea"))], join="outer"
    )
    known = pd.concat([pd.concat([as_frame(each) for each in studies])[25:35], as_frame(make(genes="ea"))])
    np.testing.assert_array_equal(read(cells), known.fillna(0))
    np.testing.assert_array_equal(measured_by_cell(cells), known.notna())


def test_codes_that_were_fixed_or_agree_stay(files):
    paths, (first, second) = files
    whole = cellpipes.open(first).assign(name=list(first.obs_names))
    again = cellpipes.concat([whole.subset([7]), whole.subset([3])])
    assert column(again, "name").tolist() == column(whole, "name")[[7, 3]].tolist()
    fixed = cellpipes.open(paths[1], obs="kind", categories={"kind": ["X", "NK"]}, unknown="missing")
    cells = cellpipes.concat([fixed, cellpipes.open(paths[0], obs="kind")], join="inner")
    assert list(cells.categories["kind"]) == ["X", "NK", "B", "T"]
    assert labels(cells, "kind") == [
        *(None if k == "T" else k for k in second.obs["kind"]),
        *first.obs["kind"],
    ]


def test_parts_with_their_own_peaks_and_modalities():
    peaks = [own_peaks(0), own_peaks(1)]
    samples = [{"rna": with_features("ab", seed=i), "atac": with_features(peaks[i], seed=i)} for i in (0, 1)]
    rna_only = with_features("bc", seed=2)
    parts = [cellpipes.open(samples[0]).mask("atac", [0]), cellpipes.open(samples[1])]
    with pytest.raises(ValueError, match=r"part 0 .* and .*part 1 .* each have their own peaks"):
        cellpipes.concat(parts, join="outer")
    with pytest.raises(ValueError, match=r"matrices=\{'rna': 'X'\}"):
        cellpipes.concat([*parts, cellpipes.open(rna_only)])
    parts.append(cellpipes.open(rna_only, matrices={"rna": "X"}))
    cells = cellpipes.concat(parts, join={"rna": "inner", "atac": "outer"}, peaks="merge")
    merged = cellpipes.regions.merge(*peaks).index
    expected = np.vstack([samples[i]["atac"].X @ overlap_table(peaks[i], merged) for i in (0, 1)])
    expected[0] = 0
    np.testing.assert_array_equal(read(cells, "atac"), np.pad(expected, [(0, 6), (0, 0)]))
    assert presence_masks(cells) == {"rna": [True] * 18, "atac": [False] + [True] * 11 + [False] * 6}
    assert list(cells.var["rna"].index) == ["b"]


def test_resuming_needs_the_same_parts(files):
    def loader(rows=slice(20), masked=(1,), **options):
        first, second = (cellpipes.open(path) for path in files[0])
        parts = [first.subset(rows), second.mask("X", list(masked))]
        return cellpipes.concat(parts, join="inner").shuffle(0).batch(8).densify().loader(**options)

    with loader() as first, loader(workers=1) as second, loader(masked=[2]) as other:
        batches = iter(first)
        next(batches)
        second.load_state_dict(state := first.state_dict())
        assert batches_of(second) == batches_of(batches)
        with pytest.raises(ValueError, match="matrix X"):
            other.load_state_dict(state)


def test_subsets_of_row_groups_are_shuffled_as_those_of_a_list(tmp_path):
    atlases = pytest.importorskip("tests.parquet.atlases")
    folders = [tmp_path / "a", tmp_path / "b"]
    for seed, folder in enumerate(folders):
        atlases.write_tahoe(folder, atlases.counts(400, seed), n_files=1)
    keep = np.arange(400) % 5 > 0
    listed = cellpipes.open(folders).subset(np.tile(keep, 2))
    stacked = cellpipes.concat([cellpipes.open(folder).subset(keep) for folder in folders])
    for ours, theirs in zip(
        *(each.shuffle(0).batch(64).densify() for each in (stacked, listed)), strict=True
    ):
        assert ours["index"].tolist() == listed.positions(theirs["index"]).tolist()
        assert ours["X"].equal(theirs["X"])


def test_neighbours_and_controls(files):
    _, studies = files
    ring = sp.csr_matrix(np.roll(np.eye(30), 1, axis=1))
    parts = []
    for adata in studies:
        (adata := adata[:, ["b", "c"]].copy()).obsp["ring"] = ring
        parts.append(cellpipes.open(multi(rna=adata), obs="kind").subset(slice(10, None)))
    cells = cellpipes.concat(parts, source="part")
    [batch] = cells.batch(40).neighbors("rna/obsp/ring", 1).densify()
    following = [*range(1, 20), -1, *range(21, 40), -1]
    assert batch["neighbor_index"].ravel().tolist() == following
    np.testing.assert_array_equal(batch["neighbor_rna"].reshape(40, 2)[:19], read(cells, "rna")[1:20])
    [batch] = cells.batch(40).pair(cells.subset("kind == 'T'"), on="part").densify()
    assert batch["control_part"].equal(batch["part"])
    np.testing.assert_array_equal(batch["control_rna"], read(cells, "rna")[batch["control_index"]])


def test_stacks_and_masks_on_a_device(files, packed_device):  # noqa: F811
    paths, studies = files
    parts = [cellpipes.open(path) for path in paths]
    expected = to_array(quietly(ad.concat, studies)[:, ["b", "c"]].X)
    expected[3] = 0
    on_device = [part.cache(device=packed_device) for part in parts]
    for own in (parts, on_device):
        [batch] = cellpipes.concat(own, join="inner").mask("X", [3]).batch(64).to(packed_device).densify()
        np.testing.assert_array_equal(batch["X"].cpu(), expected)
    with pytest.raises(ValueError, match=r"Call \.cache\(device=...\) after concat"):
        cellpipes.concat([parts[0], on_device[1]])


def test_a_part_is_never_overwritten(files):
    cells = cellpipes.concat([cellpipes.open(path) for path in files[0]], join="inner")
    with pytest.raises(ValueError, match=r"1\.h5ad"):
        cells.batch().write(files[0][1], overwrite=True)


def test_what_cannot_be_stacked():
    cells = cellpipes.open(make())
    cases = [
        (cells, TypeError, "a list or a dict of Cells"),
        ([], ValueError, "at least one part"),
        ([cells, "b.h5ad"], TypeError, r"what cellpipes\.open\(\) returns"),
        ([cells.shuffle()], ValueError, r"concat\(parts\)\.shuffle"),
        ([cellpipes.indexed([1])], TypeError, "part 0 is a dataset of your own"),
        ([cells, cellpipes.open(make(genes="wx"))], ValueError, "have different features"),
    ]
    for parts, error, message in cases:
        with pytest.raises(error, match=message):
            cellpipes.concat(parts)


def test_a_mask_takes_a_whole_modality_and_leaves_the_others(tmp_path):
    rna, atac = study(0, "abc", ["T", "B"]), with_features(own_peaks(0), 25)
    atac.layers["counts"] = atac.X * 2
    path = save(multi(rna=rna, atac=atac), tmp_path / "a.h5mu")
    opened = cellpipes.open(path, matrices={"rna": "rna", "atac": "atac", "twice": "atac/layers/counts"})
    lowest = 8  # noqa: F841
    cells = (
        opened.map_regions("atac", "chr1:0-9000", out="sum")
        .subset(slice(5, None))
        .mask("atac", "depth < @lowest")
    )
    has = (np.arange(5, 30) >= 8) & (np.arange(5, 30) < 25)
    expected = np.pad(to_array(atac.X), [(0, 5), (0, 0)])[5:] * has[:, None]
    opened.subset(slice(5, None)).cache(tmp_path / "cache")
    for each in (cells, cells.cache(tmp_path / "cache")):
        assert presence_masks(each) == {"rna": [True] * 25} | {
            key: list(has) for key in ["atac", "twice", "sum"]
        }
        np.testing.assert_array_equal(read(each, "twice"), 2 * expected)
        np.testing.assert_array_equal(read(each, "rna"), to_array(rna.X)[5:])
    np.testing.assert_allclose(
        cells.batch().statistics("atac")["mean"], expected[has].mean(axis=0), rtol=1e-6
    )
    np.testing.assert_array_equal(
        cells.qc("atac")["total_counts"], np.where(has, expected.sum(axis=1), np.nan)
    )
    assert opened.present["atac"].sum() == 25


def test_a_mask_on_an_anndata():
    adata = make()
    adata.obsm["protein"] = np.ones((4, 2), "f4")
    cells = cellpipes.open(adata, matrices={"X": "X", "protein": "obsm/protein"})
    masked = cells.mask("protein", [1]).mask("protein", np.arange(4) == 3)
    assert presence_masks(masked) == {"protein": [True, False, True, False]}
    assert read(masked, "protein")[:, 0].tolist() == [1, 0, 1, 0]
    with pytest.raises(ValueError, match="only some of the copies"):
        cells.subset([0, 0]).mask("X", [1])


def test_objects_of_different_parts_do_not_share_a_label():
    first, second = (cellpipes.open([with_features("ab", seed=i)] * 2, source="sample") for i in (0, 1))
    with pytest.raises(ValueError, match=r"Several parts have the label 'AnnData 0' in 'sample'"):
        cellpipes.concat([first, second])
    assert cellpipes.concat([first.subset([0, 6]), first.subset([7])]).fetch(range(3))["sample"].tolist() == [
        0,
        1,
        1,
    ]
