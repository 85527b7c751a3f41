"""`map_features`, and the options of `open` that rename and sum features."""

import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from tests.catalog.samples import fingerprint, read, save, table, to_array
from tests.mapping.samples import as_frame, measured_by_cell, with_features
from tests.stages.conftest import packed_device  # noqa: F401


def random_pairs(rng, old, new, n):
    return pd.DataFrame({"old": rng.choice(old, n), "new": rng.choice(new, n)})


def product(values, pairs, names):
    """Multiply a table of cells by features with the map that the pairs spell."""
    links = pd.crosstab(pairs["old"], pairs["new"]).clip(upper=1)
    return values @ links.reindex(index=values.columns, columns=names, fill_value=0)


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray])
def test_random_maps_in_turn_equal_the_products(form):
    rng = np.random.default_rng(0)
    for seed in range(15):
        adata = with_features([f"g{i}" for i in range(150)], seed=seed, form=form)
        cells, expected = cellpipes.open(adata), as_frame(adata)
        for step in range(2):
            new = [f"{step}n{i}" for i in range(rng.choice([3, 90, 5000]))]
            pairs = random_pairs(rng, expected.columns, new, rng.choice([5, 60, 400]))
            cells = cells.map_features("X", pairs)
            assert set(cells.var["X"].index) == set(pairs["new"])
            expected = product(expected, pairs, cells.var["X"].index)
        np.testing.assert_array_equal(read(cells), expected)
        some = list(expected.columns[::-2])
        np.testing.assert_array_equal(read(cells.select("X", some)), expected[some])


@pytest.mark.parametrize(
    "to",
    [
        "id",
        {"a": "Y", "b": "X", "c": None, "d": "Y", "other": "Z"},
        {"d": "Y", "b": "X", "a": "Y"}.get,
        pd.Series({"d": "Y", "b": "X", "a": "Y", "c": np.nan}),
        [("d", "Y"), ("b", "X"), ("a", "Y"), ("a", "Y"), ("c", "")],
    ],
    ids=["column", "dict", "function", "Series", "pairs"],
)
def test_each_way_to_give_names(to):
    adata = with_features("abcd", id=pd.Categorical(["Y", "X", None, "Y"]))
    x, cells = as_frame(adata), cellpipes.open(adata).map_features("X", to)
    assert cells.var["X"]["original_name"].dropna().to_dict() == {"X": "b"}
    assert list(cells.var["X"].index) == ["Y", "X"]
    np.testing.assert_array_equal(read(cells), np.c_[x.a + x.d, x.b])


def test_lists_of_names_and_numbers_as_names():
    adata = with_features(["1", "2", "3"], entrez=[7157.0, np.nan, 920.0])
    cells, x = cellpipes.open(adata), to_array(adata.X)
    assert list(cells.map_features("X", "entrez").var["X"].index) == ["7157", "920"]
    found = table(cells.map_features("X", {1: ["p", "q"], 2: {"r", "q"}, 3: []}))
    assert list(found) == ["p", "q", "r"]
    np.testing.assert_array_equal(found, np.c_[x[:, 0], x[:, 0] + x[:, 1], x[:, 1]])


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray])
@pytest.mark.parametrize("dtype", [bool, "u1", "i4"])
def test_sums_do_not_overflow(form, dtype):
    most = 1 if dtype is bool else np.iinfo(dtype).max
    adata = ad.AnnData(form(np.full((2, 300), most, dtype)))
    cells = cellpipes.open(adata).map_features("X", lambda name: "one" if name == "0" else "rest")
    for each in (cells, cells.cache()):
        assert read(each).tolist() == [[most, most * 299]] * 2
    assert read(cells.select("X", ["one"])).dtype == read(cells).dtype


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray])
def test_sums_beyond_64_bits_are_refused(form):
    adata = ad.AnnData(form(np.array([[2**60, 1], [2**62, 2**62]])))
    cells = cellpipes.open(adata).map_features("X", lambda name: "all")
    assert read(cells.subset([0])).tolist() == [[2**60 + 1]]
    with pytest.raises(OverflowError, match="may not fit in 64 bits"):
        cells.fetch([1])


def test_a_sum_is_measured_where_any_of_its_features_is():
    first, second = with_features("abc"), with_features("bde", seed=1)
    to = {"a": "ad", "d": "ad", "c": "c", "e": "e"}
    cells = cellpipes.open([first, second], join="outer").map_features("X", to, out="new")
    assert cells.measured["new"].tolist() == [[True, True, False], [True, False, True]]
    assert list(cells.var["X"].index) == list("abcde")
    known = pd.DataFrame(read(cells, "new"), columns=["ad", "c", "e"]).where(measured_by_cell(cells, "new"))
    np.testing.assert_allclose(cells.batch().statistics("new")["mean"], known.mean())


def test_a_new_key_keeps_the_presence_of_its_source():
    cells = cellpipes.open({"rna": with_features("ab"), "prot": with_features("xy", 4)})
    batch = cells.map_features("prot", lambda name: "all", out="total").fetch(range(6))
    assert batch["total_present"].tolist() == [True] * 4 + [False] * 2
    with pytest.raises(ValueError, match="would overwrite the batch's 'rna'"):
        cells.map_features("prot", str.upper, out="rna")


@pytest.fixture(scope="module")
def two_maps(tmp_path_factory):
    """A gzipped file, and two maps onto the same names in the same order."""
    adata, path = with_features("abcd", 40), tmp_path_factory.mktemp("maps") / "a.h5ad"
    adata.write(path, compression="gzip")
    x = as_frame(adata)
    return path, [
        ({"a": ["P", "Q"], "b": list("PQRST"), "c": "P"}, np.c_[x.a + x.b + x.c, x.a + x.b, x.b, x.b, x.b]),
        ({"a": ["P", "Q"], "b": list("PQRST"), "c": "Q"}, np.c_[x.a + x.b, x.a + x.b + x.c, x.b, x.b, x.b]),
    ]


def test_a_cache_folder_tells_maps_apart(two_maps, tmp_path):
    path, cases = two_maps
    for to, expected in cases * 2:
        mapped = cellpipes.open(path).map_features("X", to)
        for cells in (mapped, mapped.cache(tmp_path), cellpipes.open(path).cache().map_features("X", to)):
            np.testing.assert_array_equal(read(cells), expected)


def test_a_checkpoint_tells_maps_apart(two_maps):
    path, ((one, _), (other, _)) = two_maps

    def loader(to):
        return cellpipes.open(path).map_features("X", to, out="new").shuffle(0).batch(8).densify().loader()

    with loader(one) as first, loader(one) as second, loader(other) as third:
        batches = iter(first)
        next(batches)
        second.load_state_dict(state := first.state_dict())
        assert [each["new"].tolist() for each in second] == [each["new"].tolist() for each in batches]
        with pytest.raises(ValueError, match="matrix new"):
            third.load_state_dict(state)


def test_mapped_rows_reach_a_device(two_maps, packed_device):  # noqa: F811
    path, ((to, expected), _) = two_maps
    cells = cellpipes.open(path)
    for mapped in (cells.map_features("X", to), cells.cache(device=packed_device).map_features("X", to)):
        [batch] = mapped.batch(64).to(packed_device).log1p("X").densify()
        np.testing.assert_allclose(batch["X"].cpu(), np.log1p(expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("to", "error", "message"),
    [
        ("symbol", KeyError, "no var column 'symbol'"),
        ({"ENSG1": "A"}, KeyError, "named like 'a', 'b'. It has new names for 'ENSG1'"),
        (lambda name: None, KeyError, "gives no new name"),
        (["A", "B"], TypeError, r"zip\(old_names, new_names\)"),
        (pd.DataFrame({"x": [1], "y": [1], "z": [1]}), ValueError, "a table of two columns"),
    ],
)
def test_bad_maps(to, error, message):
    with pytest.raises(error, match=message):
        cellpipes.open(with_features("ab")).map_features("X", to)


def test_var_names_by_function_and_by_mapping(tmp_path):
    first, second = with_features(["E1.4", "E2.1", "E1.5"]), with_features(["MT-B", "A", "E3"], seed=1)
    paths = [save(first, tmp_path / "1.h5ad"), save(second, tmp_path / "2.h5ad")]
    names = [lambda name: name.split(".")[0], {"A": "E1", "MT-B": "E2"}]
    with pytest.raises(ValueError, match=r"'E1.4', 'E1.5' of .* the one name 'E1'. Pass duplicates="):
        cellpipes.open(paths, var_names=names, join="outer")
    cells = pickle.loads(pickle.dumps(cellpipes.open(paths, var_names=names, join="outer", duplicates="sum")))
    x, y = to_array(first.X), to_array(second.X)
    np.testing.assert_array_equal(read(cells), np.r_[x @ [[1, 0, 0], [0, 1, 0], [1, 0, 0]], y[:, [1, 0, 2]]])
    assert cells.var["X"]["original_name"].fillna("").to_dict() == {"E1": "", "E2": "E2.1", "E3": "E3"}
    assert cells.measured["X"].tolist() == [[True, True, False], [True] * 3]
    with pytest.raises(KeyError, match="gives no new name"):
        cellpipes.open(paths, var_names={"X": "gene_ids"})
    with pytest.raises(ValueError, match="several names"):
        cellpipes.open(second, var_names=pd.Series(["E1", "E2"], ["A", "A"]))


def test_equal_files_with_their_own_mappings(tmp_path):
    adata = with_features("ab")
    path, x = save(adata, tmp_path / "a.h5ad"), to_array(adata.X)
    same, swapped = (
        cellpipes.open([path] * 40, var_names=[None] * 39 + [to]) for to in (None, {"a": "b", "b": "a"})
    )
    np.testing.assert_array_equal(read(swapped)[-12:], np.r_[x, x[:, ::-1]])
    assert fingerprint(same) != fingerprint(swapped)


def test_a_function_for_genes_leaves_peaks_whole():
    sample = {"rna": with_features(["E1.4"]), "atac": with_features(["GL000194.1:100-600"])}
    cells = cellpipes.open(sample, var_names=lambda name: name.split(".")[0])
    assert [list(var.index) for var in cells.var.values()] == [["E1"], ["GL000194.1:100-600"]]


def test_repeated_names_are_summed_in_one_file():
    adata = with_features("abab")
    x = to_array(adata.X)
    assert read(cellpipes.open(adata)).shape == (6, 4)
    np.testing.assert_array_equal(read(cellpipes.open(adata, duplicates="sum")), x[:, :2] + x[:, 2:])


def test_a_join_for_each_modality():
    samples = [{"rna": with_features(genes), "prot": with_features(genes.upper())} for genes in ("ab", "bc")]
    keys = {"counts": "rna", "prot": "prot"}
    cells = cellpipes.open(samples, matrices=keys, join={"rna": "inner", "prot": "outer"})
    assert {key: "".join(var.index) for key, var in cells.var.items()} == {"counts": "b", "prot": "ABC"}
    with pytest.raises(ValueError, match="have different features: 'A', 'C'"):
        cellpipes.open(samples, join={"rna": "inner"})
    with pytest.raises(KeyError, match="Did you mean 'prot'"):
        cellpipes.open(samples, join={"protein": "inner"})
    with pytest.raises(ValueError, match='must be "inner" or "outer"'):
        cellpipes.open(samples, join={"rna": "left"})


def test_features_of_one_name_get_their_own_entries_of_a_column():
    data = with_features("aabc", ids=["x", "y", "z", None])
    cells, ids = cellpipes.open(data), data.var["ids"]
    for to in (ids, zip(data.var_names, ids, strict=True)):
        mapped = cells.map_features("X", to)
        assert mapped.var["X"].index.tolist() == ["x", "y", "z"]
        np.testing.assert_array_equal(read(mapped), data.X[:, :3].toarray())
    assert cellpipes.open(data, var_names=ids).var["X"].index.tolist() == ["x", "y", "z", "c"]
    with pytest.raises(ValueError, match=r"Several features are named 'a'.*whole column"):
        cells.map_features("X", ids.dropna())


@pytest.mark.parametrize("way", ["map_features", "open", "stacked"])
def test_a_sum_is_not_described_as_its_first_term(way):
    places = {"chrom": ["chr1"] * 3, "start": [0, 9000, 5000], "end": [100, 9100, 5100]}
    adata = with_features(["MT-A", "MT-C", "B"], mt=[True, True, False], **places)
    to = {"MT-A": "mixed", "B": "mixed", "MT-C": "alone"}
    if way == "map_features":
        sets = cellpipes.open(adata).map_features("X", to)
    else:
        data = [adata[:, [1]].copy(), adata] if way == "stacked" else adata
        sets = cellpipes.open(data, var_names=to, duplicates="sum", join="outer").subset(slice(-6, None))
    assert sets.var["X"].loc["mixed"].dropna().to_dict() == {"chrom": "chr1"}
    assert sets.var["X"].loc["alone"].tolist() == [True, "chr1", 9000, 9100, "MT-C"]
    np.testing.assert_array_equal(sets.qc("X", mt="MT-")["total_counts_mt"], as_frame(adata)["MT-C"])
    with pytest.raises(ValueError, match="not a region"):
        sets.map_regions("X", ["chr1:0-100"])
