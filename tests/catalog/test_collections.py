import hashlib
import json
import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from tests.catalog import samples
from tests.catalog.samples import (
    column,
    fingerprint,
    labels,
    make,
    multi,
    presence_masks,
    read,
    save,
    table,
    to_array,
)


def test_the_same_genes_in_another_order_and_other_formats(tmp_path):
    parts = [
        make("ab", "xyz"),
        make("ab", "zxy", seed=1, form=np.asarray),
        make("c", "yzx", seed=2, form=sp.csc_matrix),
    ]
    paths = [save(parts[0], tmp_path / "a.h5ad"), save(parts[1], tmp_path / "b.zarr")]
    cells = cellpipes.open([*paths, parts[2]], source="file")
    found, expected = table(cells), pd.concat([part.to_df() for part in parts])
    assert (list(found.index), list(found.columns)) == (list("ababc"), list("xyz"))
    np.testing.assert_array_equal(found, expected[list("xyz")])
    assert column(cells, "file").tolist() == [0, 0, 1, 1, 2]
    assert list(cells.categories["file"]) == [*map(str, paths), "AnnData 2"]
    assert cells.measured["X"].tolist() == [[True] * 3] * 3
    assert not presence_masks(cells)


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_random_joins_equal_anndata(join):
    rng = np.random.default_rng(0)
    for seed in range(25):
        parts = [
            make("ab", rng.permutation(list("stuvwxy"))[: rng.integers(5, 8)], seed=seed + i, form=form)
            for i, form in enumerate(rng.choice([np.asarray, sp.csr_matrix], 3))
        ]
        cells = cellpipes.open(parts, join=join)
        found, expected = table(cells), samples.quietly(ad.concat, parts, join=join, fill_value=0).to_df()
        first_seen = dict.fromkeys(name for part in parts for name in part.var_names)
        assert list(found) == [name for name in first_seen if name in expected]
        np.testing.assert_array_equal(found, expected[found.columns])
        np.testing.assert_array_equal(cells.measured["X"], [found.columns.isin(p.var_names) for p in parts])


def test_measured_follows_each_file_where_lists_of_genes_recur():
    lists = ["xy", "yz", "yx", "w", "yz", "xy", "wz"]
    cells = cellpipes.open([make(genes=genes) for genes in lists], join="outer")
    for chosen in ("xyzw", "zx", "y"):
        expected = [[gene in genes for gene in chosen] for genes in lists]
        assert cells.select("X", list(chosen)).measured["X"].tolist() == expected
        assert cells.batch(2).select("X", list(chosen)).measured["X"].tolist() == expected


def test_var_comes_from_the_first_file_that_has_the_feature():
    parts = [make(genes="xy", var={"n": [1, 2]}), make(genes="zx", var={"n": [3, 4]})]
    assert cellpipes.open(parts, join="outer").var["X"]["n"].to_dict() == {"x": 1, "y": 2, "z": 3}


def test_different_features_need_a_join():
    with pytest.raises(ValueError, match=r"AnnData 0:var and AnnData 2:var .*'y'.*inner.*outer"):
        cellpipes.open([make(genes="xy"), make(genes="yx"), make(genes="x")])
    with pytest.raises(ValueError, match=r"No feature is in every file.*var_names"):
        cellpipes.open([make(genes="xy"), make(genes="z")], join="inner")
    with pytest.warns(UserWarning, match="no feature in common"):
        cellpipes.open([make(genes="xy"), make(genes="z")], join="outer")


@pytest.mark.parametrize(
    ("second", "var_names"),
    [
        (make("b", "pq", seed=1, var={"id": ["E2", "E1"]}), "id"),
        (make("b", "pq", seed=1, var={"ensembl": ["E2", "E1"]}), ["id", "ensembl"]),
        (make("b", ["E2", "E1"], seed=1), ["id", None]),
    ],
)
def test_var_names(second, var_names):
    first = make("a", "xx", var={"id": pd.Categorical(["E1", "E2"])})
    found = table(cellpipes.open([first, second], var_names=var_names))
    assert list(found) == ["E1", "E2"]
    np.testing.assert_array_equal(found, [to_array(first.X)[0], to_array(second.X)[0, ::-1]])


def test_var_names_spares_modalities_and_features_without_ids():
    rna = make(genes="xyz", var={"id": ["E1", None, None]})
    cells = cellpipes.open({"rna": rna, "atac": make(genes="pq")}, var_names="id")
    assert [list(var.index) for var in cells.var.values()] == [["E1", "y", "z"], ["p", "q"]]
    with pytest.raises(KeyError, match="AnnData 1:var has no column 'id'"):
        cellpipes.open([rna, make(genes="xyz")], var_names="id")


def test_var_names_keeps_the_old_names_for_qc():
    data = make("abc", ["MT-A", "B", "MT-C"], var={"id": ["E1", "E2", None]})
    cells = cellpipes.open(data, var_names="id")
    assert cells.var["X"]["original_name"].to_dict() == {"E1": "MT-A", "E2": "B", "MT-C": "MT-C"}
    totals = cells.qc("X", mt="MT-", first="E1")
    np.testing.assert_array_equal(totals["total_counts_mt"], to_array(data.X)[:, [0, 2]].sum(1))
    np.testing.assert_array_equal(totals["total_counts_first"], to_array(data.X)[:, 0])
    assert list(data.var) == ["id"]
    assert "original_name" not in cellpipes.open(data).var["X"]


def test_old_names_come_from_whichever_file_has_them_and_replace_no_column():
    by_id = make("a", ["E1", "E2", "E9"], var={"original_name": list("pqr")})
    by_symbol = make("b", ["MT-C", "MT-A", "B"], seed=1, var={"id": ["E3", "E1", "E2"]})
    cells = cellpipes.open([by_id, by_symbol], var_names=[None, "id"], join="outer")
    assert cells.var["X"]["original_name_"].to_dict() == {"E1": "MT-A", "E2": "B", "E9": "E9", "E3": "MT-C"}
    assert cells.var["X"]["original_name"].tolist()[:3] == list("pqr")
    expected = [to_array(by_id.X)[0, 0], to_array(by_symbol.X)[0, :2].sum()]
    np.testing.assert_array_equal(cells.qc("X", mt="MT-")["total_counts_mt"], expected)


def test_repeated_features_are_refused_only_where_they_are_ambiguous():
    twice = make("a", "xxy")
    assert list(table(cellpipes.open([twice, twice]))) == list("xxy")
    assert list(table(cellpipes.open([twice, make("b", "y")], join="inner"))) == ["y"]
    outer = table(cellpipes.open([make("b", "y"), twice], join="outer"))
    assert list(outer) == list("yxx")
    np.testing.assert_array_equal(outer.loc["a"], to_array(twice.X)[0, [2, 0, 1]])
    with pytest.raises(ValueError, match=r"AnnData 1:var repeats the feature names 'x'.*var_names"):
        cellpipes.open([make("b", "yx"), twice], join="inner")


def test_a_modality_or_column_that_some_files_lack(tmp_path):
    atac = make("ba", "pq", seed=1)
    both = save(multi(rna=make("ab", kind=["B", "T"], n=[1, 2]), atac=atac), tmp_path / "both.h5mu")
    cells = cellpipes.open([{"rna": make("a")}, both], obs=["kind", "n"])
    assert presence_masks(cells)["atac"] == [False, True, True]
    assert cells.measured["atac"].tolist() == [[False, False], [True, True]]
    np.testing.assert_array_equal(read(cells, "atac"), [[0, 0], *to_array(atac.X)[::-1]])
    assert labels(cells, "kind") == [None, "B", "T"]
    np.testing.assert_array_equal(column(cells, "n"), [np.nan, 1, 2])


def test_plain_files_join_the_only_modality(tmp_path):
    plain, tenx = make("a", ["NA", "CD3"]), samples.write_tenx_h5(tmp_path / "raw.h5", [0, 2])
    found = table(cellpipes.open([tenx, plain]), "rna")
    np.testing.assert_array_equal(found, [*samples.TENX_COUNTS[:, [0, 2]], to_array(plain.X)[0, ::-1]])
    with pytest.raises(ValueError, match=r"AnnData 0 has no modalities.*dict"):
        cellpipes.open([plain, {"rna": plain, "atac": plain}])


def test_obsm_is_matched_by_name_where_it_has_names():
    one, two = make("a"), make("b")
    one.obsm["prot"] = pd.DataFrame({"CD3": [1], "CD4": [2]}, index=one.obs_names)
    two.obsm["prot"] = pd.DataFrame({"CD4": [3], "CD3": [4]}, index=two.obs_names)
    one.obsm["pca"], two.obsm["pca"] = np.ones((1, 2)), np.ones((1, 3))
    assert read(cellpipes.open([one, two], matrices={"p": "obsm/prot"}), "p").tolist() == [[1, 2], [4, 3]]
    with pytest.raises(ValueError, match=r"obsm/pca has 2 columns and .* has 3"):
        cellpipes.open([one, two], matrices="obsm/pca", join="outer")
    two.obsm["prot"] = np.ones((1, 2))
    with pytest.raises(ValueError, match="have names and those of AnnData 1:obsm/prot have none"):
        cellpipes.open([one, two], matrices="obsm/prot")


def test_an_empty_file_and_a_file_given_twice(tmp_path):
    adata = make(kind=list("BTBT"))
    path, empty = save(adata, tmp_path / "a.h5ad"), save(adata[:0].copy(), tmp_path / "empty.h5ad")
    cells = cellpipes.open((each for each in [path, empty, path]), obs="kind", source="file")
    np.testing.assert_array_equal(table(cells), np.tile(to_array(adata.X), (2, 1)))
    assert column(cells, "file").tolist() == [0] * 4 + [2] * 4
    assert labels(cells, "kind") == list("BTBT") * 2


def test_the_fingerprint_is_pinned_and_follows_the_content(tmp_path):
    adata = make("ab", "xy")
    adata.layers["counts"] = adata.X
    barcodes, genes = (hashlib.sha256(text).hexdigest()[:16] for text in (b"a\0b\0", b"x\0y\0"))
    expected = {"barcodes": f"2 cells, {barcodes}", "matrix X": f"X, 2 features, {genes}"}
    for same in (adata, save(adata, tmp_path / "a.zarr"), [adata[:1], adata[1:, ::-1]]):
        assert fingerprint(cellpipes.open(same)) == expected
    others = [cellpipes.open(adata[::-1]), cellpipes.open(adata[:, ::-1])]
    others.append(cellpipes.open(adata, matrices={"X": "layers/counts"}))
    assert len({json.dumps(each) for each in [expected, *(fingerprint(other) for other in others)]}) == 4
    cells = cellpipes.open(save(adata, tmp_path / "gone.h5ad"))
    fingerprint(cells)
    (tmp_path / "gone.h5ad").unlink()
    assert fingerprint(cells) == expected


def test_pickled_cells_of_a_file_keep_no_barcodes(tmp_path):
    names = [f"{'ACGT' * 10}-{i}" for i in range(5000)]
    path = save(multi(rna=make(names, kind=["B"] * 5000), atac=make(names[:9:-1], "pq")), tmp_path / "a.h5mu")
    cells = cellpipes.open(path, obs="kind")
    fingerprint(cells)
    pickled = pickle.dumps(cells)
    assert b"ACGT" not in pickled
    assert len(pickled) < 40 * 5000
    assert list(pickle.loads(pickled).obs.index) == list(cells.obs.index) == names


THOUSAND = """
import json, resource, sys
from pathlib import Path
import numpy as np
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import cellpipes

cells = cellpipes.open(sorted(Path(sys.argv[1]).iterdir()), obs="kind", source="file")
batches = list(cells.shuffle(seed=0).batch(256).densify())
print(json.dumps({key: np.concatenate([batch[key] for batch in batches]).tolist() for key in batches[0]}))
"""


@pytest.mark.slow
def test_a_thousand_files_under_256_descriptors(python, tmp_path):
    parts = [
        make("ab", "xyz", kind=pd.Categorical(["B", "T"])),
        make("ab", "zyx", seed=1, kind=pd.Categorical(["NK", "T"])),
    ]
    contents = [save(part, tmp_path / "0000.h5ad").read_bytes() for part in parts]
    for i in range(1000):
        (tmp_path / f"{i:04}.h5ad").write_bytes(contents[i % 2])
    output = python.output("-c", THOUSAND, tmp_path)
    found = {key: np.array(values) for key, values in json.loads(output).items()}
    rows = found["index"]
    assert sorted(rows) == list(range(2000))
    np.testing.assert_array_equal(
        found["X"], pd.concat([part.to_df() for part in parts]).to_numpy()[rows % 4]
    )
    np.testing.assert_array_equal(found["kind"], np.array([0, 1, 2, 1])[rows % 4])
    np.testing.assert_array_equal(found["file"], rows // 2)
