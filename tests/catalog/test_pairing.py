import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest

import cellpipes
from tests.catalog.samples import (
    assert_holds,
    column,
    labels,
    make,
    multi,
    presence_masks,
    quietly,
    read,
    rewrite,
    save,
    to_array,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["dict", "dict of files", "object", "h5mu", "zarr"])
def paired(request, tmp_path):
    def build(**modalities):
        if request.param == "dict":
            return modalities
        if request.param == "dict of files":
            return {key: save(adata, tmp_path / f"{key}.h5ad") for key, adata in modalities.items()}
        mdata = multi(**modalities)
        return mdata if request.param == "object" else save(mdata, tmp_path / f"data.{request.param}")

    return build


def test_cells_are_the_union(paired):
    rna, atac = make("ab", kind=["B", "T"]), make("cb", "pq", seed=1, form=np.asarray, kind=["NK", "T"])
    cells = cellpipes.open(paired(rna=rna, atac=atac), obs=["kind", "atac:kind"])
    assert list(cells.obs.index) == ["a", "b", "c"]
    assert list(cells.var) == ["rna", "atac"]
    assert_holds(cells, "rna", rna)
    assert_holds(cells, "atac", atac)
    assert labels(cells, "kind") == ["B", "T", "NK"]
    assert labels(cells, "atac:kind") == [None, "T", "NK"]


def test_the_same_cells_in_another_order(paired):
    rna, atac = make("abcd"), make("dbac", "pq", seed=1)
    cells = cellpipes.open(paired(rna=rna, atac=atac))
    assert_holds(cells, "rna", rna)
    assert_holds(cells, "atac", atac)


def test_the_cells_do_not_depend_on_the_matrices_chosen():
    cells = cellpipes.open({"rna": make("ab"), "atac": make("cb")}, matrices={"peaks": "atac/X"})
    assert presence_masks(cells) == {"peaks": [False, True, True]}


@pytest.mark.parametrize("stored", [False, True])
def test_a_stale_obsmap_and_global_obs(tmp_path, stored):
    mdata = multi(rna=make("abcd"), atac=make("abcd", "pq"))
    mdata.obs["score"] = [1, 2, 3, 4]
    rna, atac = make("edb", seed=2), make("cbf", "pq", seed=3)
    if stored:
        data = save(mdata, tmp_path / "stale.h5mu")
        with h5py.File(data, "r+") as file:
            for key, adata in {"rna": rna, "atac": atac}.items():
                del file[f"mod/{key}"]
                ad.io.write_elem(file["mod"], key, adata)
    else:
        data = mdata
        getattr(mdata, "_mod", mdata.mod).update(rna=rna, atac=atac)  # Early mudata has a plain dict.
    cells = cellpipes.open(data, obs="score")
    assert list(cells.obs.index) == list("bcdef")
    assert_holds(cells, "rna", rna)
    assert_holds(cells, "atac", atac)
    np.testing.assert_array_equal(column(cells, "score"), [2, 3, 4, np.nan, np.nan])


def test_the_global_order_wins_and_carries_the_global_obsm(tmp_path):
    rna = make("abc")
    mdata = multi(rna=rna)
    mdata.obsm["X_joint"] = np.array([[1.0], [2.0], [3.0]])
    path = save(mdata, tmp_path / "order.h5mu")
    rewrite(path, "obs/_index", np.array([b"c", b"x", b"a"]))
    cells = cellpipes.open(path, matrices=["rna", "obsm/X_joint"])
    assert list(cells.obs.index) == ["c", "a", "b"]
    assert_holds(cells, "rna", rna)
    assert read(cells, "obsm/X_joint").tolist() == [[1], [3], [0]]
    assert presence_masks(cells)["obsm/X_joint"] == [True, True, False]


def test_random_pairings():
    rng = np.random.default_rng(0)
    for seed in range(30):
        modalities = {
            key: make(rng.permutation(list("abcdefg"))[: rng.integers(4, 8)], seed=seed + i)
            for i, key in enumerate(["rna", "atac", "prot"])
        }
        cells = cellpipes.open(modalities)
        first_seen = dict.fromkeys(name for adata in modalities.values() for name in adata.obs_names)
        assert list(cells.obs.index) == list(first_seen)
        for key, adata in modalities.items():
            assert_holds(cells, key, adata)


def test_no_common_barcode_warns_with_examples(paired):
    data = paired(rna=make(["AAC-1"]), atac=make(["s1_AAC"], "pq"))
    with pytest.warns(UserWarning, match=r"no barcode in common.*'AAC-1'.*'s1_AAC'"):
        assert len(cellpipes.open(data)) == 2


@pytest.mark.parametrize("tags", [["A", "C", "G"], ["G", "C", "A"], ["T", "G", "A"], ["G", "A-1"]])
def test_barcodes_pair_with_and_without_the_suffix(tags):
    rna, prot = make(["A-1", "C-1", "G-1"]), make(tags, "pq", seed=1)
    cells = cellpipes.open({"rna": rna, "prot": prot})
    assert list(cells.obs.index) == ["A-1", "C-1", "G-1", *(["T"] if "T" in tags else [])]
    prot.obs_names = [tag if tag in ("T", "A-1") else f"{tag}-1" for tag in tags]
    assert_holds(cells, "rna", rna)
    assert_holds(cells, "prot", prot)


@pytest.mark.parametrize(
    ("rna", "prot", "why"),
    [
        (["A-1", "A-2"], ["A"], "other suffixes too, as in 'A-2'"),
        (["A-1", "C-2"], ["A"], "other suffixes too, as in 'C-2'"),
        (["A-1"], ["A", "C", "C-1"], "both with it and without it"),
    ],
)
def test_a_suffix_that_may_tell_cells_apart_is_kept(rna, prot, why):
    with pytest.warns(UserWarning, match=f"no barcode in common.*is not ignored, because .*{why}"):
        cells = cellpipes.open({"rna": make(rna), "prot": make(prot, "pq")})
    assert list(cells.obs.index) == rna + prot


def test_a_mudata_keeps_the_cells_that_it_lists():
    data = multi(rna=make(["A-1", "C"]), prot=make(["A", "C"], "pq"))
    assert list(cellpipes.open(data).obs.index) == list(data.obs_names)


@pytest.mark.parametrize("second", ["cd", "bc"])
def test_modalities_that_share_features_hold_different_cells(tmp_path, second):
    one, two = make("ab"), make(second, seed=1)
    mdata = multi(axis=1, one=one, two=two)
    for data in (mdata, save(mdata, tmp_path / "axis.h5mu")):
        cells = cellpipes.open(data)
        assert list(cells.obs.index) == list(mdata.obs_names) == ["a", "b", *second]
        assert presence_masks(cells)["two"] == [False, False, True, True]
        np.testing.assert_array_equal(read(cells, "two")[2:], to_array(two.X))


def test_a_repeated_barcode_is_refused_where_it_is_ambiguous():
    with pytest.raises(ValueError, match=r"'rna':obs repeats the barcode 'b'"):
        cellpipes.open({"rna": make("abb"), "atac": make("ba")})


@pytest.mark.parametrize(("other", "barcodes"), [("abb", "abb"), ("ca", "abbc")])
def test_a_repeated_barcode_is_fine_elsewhere(other, barcodes):
    rna = make("abb")
    cells = cellpipes.open({"rna": rna, "atac": make(other)})
    assert list(cells.obs.index) == list(barcodes)
    np.testing.assert_array_equal(read(cells, "rna")[:3], to_array(rna.X))


def test_a_global_column_is_not_guessed_for_repeated_barcodes(tmp_path):
    mdata = multi(rna=make("abc", depth=[1, 2, 3]))
    mdata.obs["score"] = [1, 2, 3]
    path = save(mdata, tmp_path / "twice.h5mu")
    rewrite(path, "obs/_index", np.array([b"b", b"a", b"b"]))
    rewrite(path, "mod/rna/obs/_index", np.array([b"a", b"b", b"b"]))
    assert column(cellpipes.open(path, obs="rna:depth"), "rna:depth").tolist() == [2, 1, 3]
    with pytest.raises(ValueError, match=r"obs/score cannot be matched.*'b'"):
        cellpipes.open(path, obs="score")


def test_modalities_that_disagree_about_a_label():
    data = {"rna": make("ab", kind=["B", "T"]), "atac": make("ba", kind=["NK", "B"])}
    with pytest.raises(ValueError, match=r"cell 'b' has T in .*rna.* NK in .*'rna:kind' or 'atac:kind'"):
        cellpipes.open(data, obs="kind")
    assert list(cellpipes.open(data).obs) == ["rna:kind", "atac:kind"]


def test_labels_agree_by_value_and_not_by_code():
    rna = make("abc", kind=pd.Categorical(["B", "T", None], ["T", "B"]), n=[1, 2, 3])
    atac = make("cba", kind=pd.Categorical(["NK", "T", None], ["NK", "B", "T"]), n=[3, 2, 1])
    cells = cellpipes.open({"rna": rna, "atac": atac}, obs=["kind", "n"])
    assert list(cells.categories["kind"]) == ["T", "B", "NK"]
    assert labels(cells, "kind") == ["B", "T", "NK"]
    assert column(cells, "n").dtype.kind == "i"


def test_a_bare_name_is_global_and_a_prefixed_one_is_the_modalitys_own():
    mdata = multi(rna=make("ab", leiden=["0", "1"]))
    mdata.obs["leiden"] = ["5", "5"]
    mdata.obs["rna:leiden"] = ["stale", "stale"]
    cells = quietly(cellpipes.open, mdata, obs=["leiden", "rna:leiden"])
    assert labels(cells, "leiden") == ["5", "5"]
    assert labels(cells, "rna:leiden") == ["0", "1"]


@pytest.mark.parametrize("ending", ["", "h5mu", "zarr"])
def test_a_modality_with_labels_and_no_matrix(tmp_path, ending):
    rna, receptors = make("abcd"), make("db", [], clone=pd.Categorical(["c2", "c1"]))
    receptors.X = None
    receptors.obsm["umap"] = np.eye(2)
    mdata = multi(rna=rna, airr=receptors)
    data = save(mdata, tmp_path / f"a.{ending}") if ending else mdata
    for source in (data, [data], {"rna": rna, "airr": receptors}):
        cells = cellpipes.open(source, obs={"clone": "airr:clone"})
        assert list(cells.var) == ["rna"]
        assert_holds(cells, "rna", rna)
        assert column(cells, "clone").tolist() == [-1, 0, -1, 1]
    with pytest.raises(KeyError, match="has no X"):
        cellpipes.open(data, matrices="airr")


def test_a_modality_whose_matrix_is_a_layer_is_not_passed_over():
    atac = make(genes="pq")
    atac.layers["counts"], atac.X = atac.X, None
    with pytest.raises(KeyError, match=r"has no X.*'layers/counts'"):
        cellpipes.open({"rna": make(), "atac": atac})
