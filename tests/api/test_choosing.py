import hashlib

import numpy as np
import pandas as pd
import pytest
import torch

import cellpipes


def rows_of(cells):
    return [row for batch in cells.batch(64) for row in batch["index"].tolist()]


def test_a_list_of_bools_is_a_mask(cells):
    assert rows_of(cells.subset(slice(4)).subset([True, False, True, True])) == [0, 2, 3]


@pytest.mark.parametrize("storage", ["memory", "plain", "gzip", "zarr", "csc", "dense", "dense gzip"])
def test_repeated_rows_on_every_storage(adata, tmp_path, storage):
    expected = adata.X[[0, 2, 2]].toarray()
    adata.X = adata.X.tocsc() if storage == "csc" else adata.X.toarray() if "dense" in storage else adata.X
    if storage == "zarr":
        adata.write_zarr(tmp_path / "data")
    else:
        adata.write_h5ad(tmp_path / "data", compression="gzip" if "gzip" in storage else None)
    cells = cellpipes.open(adata if storage == "memory" else tmp_path / "data")
    [batch] = cells.subset([0, 2, 2]).batch(8).densify()
    np.testing.assert_array_equal(batch["X"], expected)
    assert batch["index"].tolist() == [0, 2, 2]
    fetched = cells.fetch([0, 2, 2])["X"]
    np.testing.assert_array_equal(fetched if "dense" in storage else fetched.to_dense(), expected)


def test_choices_are_relative_and_the_index_is_not(cells, adata):
    inner = cells.subset(np.arange(100, 200)).subset(torch.tensor([5, 1]))
    assert rows_of(inner) == [105, 101]
    assert inner.fetch([1])["X"].to_dense()[0, 0] == 102
    pd.testing.assert_frame_equal(inner.obs[adata.obs.columns], adata.obs.iloc[[105, 101]])
    assert list(inner.categories["label"]) == ["B", "NK", "T"]


@pytest.mark.parametrize(
    "query", ["ill", "`cell type` == 'T' and depth > @least", "donor in ['d1', 'ill']", "index == 'cell7'"]
)
@pytest.mark.filterwarnings("ignore:In the query .* no cell's 'donor' is 'ill'")
def test_queries_equal_pandas_and_add_nothing_to_batches(cells, adata, query):
    least = 5  # noqa: F841
    chosen = cells.subset(query)
    assert list(chosen.obs.index) == list(adata.obs.query(query).index)
    assert set(chosen.fetch([0])) == {"X", "label", "index"}


def test_a_series_mask_is_aligned_by_barcode(cells, adata):
    assert rows_of(cells.subset(adata.obs["ill"][::-1])) == np.flatnonzero(adata.obs["ill"]).tolist()


@pytest.mark.parametrize(
    ("which", "error", "message"),
    [
        ([True, False], ValueError, "2 entries for 600 cells"),
        ([600], IndexError, "Position 600"),
        ([-1], IndexError, "Position -1"),
        ([0.5], TypeError, "must be integers"),
        ("dnor == 'd1'", KeyError, "dnor.*donor"),
        ("depth + 1", ValueError, "True or False"),
        (pd.Series([True], index=["cell0"]), ValueError, "no value for 599"),
    ],
)
def test_bad_subsets(cells, which, error, message):
    with pytest.raises(error, match=message):
        cells.subset(which)


def test_assign(cells):
    part = cells.subset([3, 1, 1]).assign(
        copy=[0, 1, 2],
        score=pd.Series({"cell1": 0.5, "cell9": 9.0}),
        kind=["z", "a", "z"],
        deep=lambda obs: obs["copy"] > 0,
        one=1,
    )
    batch = part.subset([2, 0]).fetch([0, 1])
    assert batch["copy"].tolist() == [2, 0]
    torch.testing.assert_close(batch["score"], torch.tensor([0.5, torch.nan]), equal_nan=True)
    assert batch["kind"].tolist() == [1, 1]
    assert batch["deep"].tolist() == [True, False]
    assert batch["one"].dtype == torch.int64
    assert list(part.categories["kind"]) == ["a", "z"]
    assert list(part.obs["kind"]) == ["z", "a", "z"]
    assert "copy" not in cells.obs


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"X": 1}, "already have"),
        ({"a": [1, 2]}, "600 cells"),
        ({"a": pd.Series(range(600))}, "none of the barcodes"),
        ({"a": pd.Series([1, 2], index=["cell1", "cell1"])}, "'cell1' repeats"),
    ],
)
def test_bad_assignments(cells, columns, message):
    with pytest.raises(ValueError, match=message):
        cells.assign(**columns)


@pytest.mark.parametrize("by", [None, "donor"])
@pytest.mark.parametrize("stratify", [None, "ill", ["ill", "cell type"]])
def test_splits_are_disjoint_and_complete_and_no_group_leaks(cells, by, stratify):
    results = set()
    for seed in range(8):
        parts = cells.split([0.5, 0.33, 0.17], by=by, stratify=stratify, seed=seed)
        assert sorted(row for part in parts for row in rows_of(part)) == list(range(600))
        np.testing.assert_allclose([len(part) for part in parts], [300, 198, 102], atol=35 if by else 1)
        if by:
            assert sum(part.obs["donor"].nunique() for part in parts) == 12
        if stratify:
            shares = [part.obs["ill"].mean() for part in parts]
            np.testing.assert_allclose(shares, cells.obs["ill"].mean(), atol=0.15 if by else 0.015)
        assert rows_of(parts[2]) == rows_of(
            cells.split([0.5, 0.33, 0.17], by=by, stratify=stratify, seed=seed)[2]
        )
        results.add(tuple(rows_of(parts[2])))
    assert len(results) > 3


def test_split_edges(cells):
    assert [len(part) for part in cells.split(0.9)] == [540, 60]
    assert [len(part) for part in cells.split([599, 0, 1])] == [599, 0, 1]
    assert all(len(part) for part in cells.split([0.98, 0.01, 0.01], by="donor"))
    singles = cells.assign(own=np.arange(600))
    assert [len(part) for part in singles.split([0.9, 0.1], stratify="own")] == [540, 60]
    with pytest.raises(ValueError, match="2 group"):
        cells.split([0.4, 0.3, 0.3], by="ill")
    with pytest.raises(ValueError, match="sums to 1"):
        cells.split([0.5, 0.6])


def test_splits_never_change_between_releases(cells):
    few = cells.subset(slice(12))
    assert rows_of(few.split([0.75, 0.25], seed=1)[1]) == [1, 3, 6]
    assert sorted(set(cells.split([0.75, 0.25], by="donor", seed=1)[1].obs["donor"])) == ["d10", "d11", "d8"]


@pytest.mark.parametrize(
    ("by", "stratify", "fractions", "released"),
    [
        ("clone", "guide", [0.8, 0.1, 0.1], "6c63cf0d6c48"),
        ("clone", "half", [0.5, 0.5], "12bdeab82271"),
        ("pair", "guide", [0.5, 0.5], "34102b75b001"),
        (None, "guide", [0.8, 0.1, 0.1], "c9015d05aad5"),
    ],
)
def test_stratified_splits_are_the_first_releases_ties_included(by, stratify, fractions, released):
    n = np.arange(2000)
    cells = cellpipes.indexed(n).assign(row=n, clone=n * n % 331, guide=n % 97, half=n // 1000, pair=n // 2)
    parts = [part.obs["row"].tolist() for part in cells.split(fractions, by=by, stratify=stratify, seed=3)]
    assert hashlib.sha256(repr(parts).encode()).hexdigest()[:12] == released


def test_collect_restores_cell_order(cells):
    part = cells.subset([9, 4, 4, 500, 7])
    batches = list(part.shuffle(seed=0).batch(2).densify())
    index = [batch["index"] for batch in batches]
    outputs = [batch["X"][:, :1].requires_grad_() for batch in batches]
    assert part.collect(outputs, index).tolist() == [[10], [5], [5], [501], [8]]
    assert part.collect(torch.cat(outputs), torch.cat(index)).shape == (5, 1)
    assert part.collect([{"z": output} for output in outputs], index)["z"][3] == 501
    with pytest.raises(ValueError, match="are missing"):
        part.collect(outputs[1:], index[1:])
    with pytest.raises(ValueError, match="are repeated"):
        part.collect(outputs + outputs[:1], index + index[:1])
    with pytest.raises(ValueError, match="one row for each"):
        part.collect(outputs[::-1], index)


@pytest.mark.parametrize(
    ("slip", "error", "fix"),
    [
        (lambda cells: cells.densify(), AttributeError, r"\.batch\(256\)\.densify"),
        (lambda cells: list(cells), TypeError, r"Iterate over \.batch"),
        (lambda cells: cells.batch().shuffle(), TypeError, r"cells\.shuffle\(\.\.\.\)\.batch"),
        (lambda cells: cells.batch().pin_memory(), TypeError, r"write \.pin\(\)"),
        (lambda cells: cells.batch().sharding_filter(), TypeError, r"\.loader\(\) shards"),
        (lambda cells: cells.shuffle().subset([0]), ValueError, r"\.subset\(\.\.\.\)\.shuffle"),
        (lambda cells: cells.sample().split(0.5), ValueError, r"\.split\(\.\.\.\)\.sample"),
        (lambda cells: cells.shuffle().sample(), ValueError, "Keep one"),
        (lambda cells: cells.shuffle().batch_from([[0]]), ValueError, r"remove \.shuffle"),
        (lambda cells: cells.batch_from(iter([[0]])), TypeError, "second epoch"),
        (lambda cells: cells.batch(0), ValueError, "size must be 1 or more"),
        (lambda cells: cells.batch().densify("rna"), KeyError, r"matrices are \['X'\]"),
        (lambda cells: cells.batch().densify(torch.float16), TypeError, "dtype="),
        (lambda cells: cellpipes.Loader(cells), TypeError, r"\.batch\("),
    ],
)
def test_a_slip_says_what_to_write(cells, slip, error, fix):
    with pytest.raises(error, match=fix):
        slip(cells)


@pytest.mark.parametrize("dtype", [bool, object, "boolean", "category"])
def test_a_mask_of_any_dtype_is_aligned_by_barcode(cells, adata, dtype):
    mask = pd.Series(np.arange(600) < 3, adata.obs_names).astype(dtype)[::-1]
    assert rows_of(cells.subset(mask)) == cells.fetch(mask)["index"].tolist() == [0, 1, 2]


def test_a_mask_of_integers_is_not_taken_for_positions(cells, adata):
    for mask in (adata.obs["ill"].astype(int), torch.tensor(adata.obs["ill"].tolist(), dtype=torch.uint8)):
        with pytest.raises(TypeError, match="For a mask, pass bools"):
            cells.subset(mask)


def test_assigned_tensors_are_numbers(cells):
    scores = torch.linspace(0, 1, 600, requires_grad=True)
    for given in (scores, list(scores), scores.half(), scores.bfloat16()):
        scored = cells.assign(score=given)
        np.testing.assert_allclose(scored.fetch(range(600))["score"], scores.detach(), atol=0.01)
    assert cells.assign(score=torch.tensor(2.5)).fetch([0, 9])["score"].tolist() == [2.5, 2.5]
    assert len(cells.assign(half=scores.round().half()).batch(400, by="half")) == 2
    with pytest.raises(ValueError, match="there are 600 cells"):
        cells.assign(score=torch.ones(1))
    chosen = torch.eye(600, requires_grad=True)[7]
    assert rows_of(cells.sample(3, weights=chosen, seed=0)) == [7, 7, 7]


def test_an_assigned_series_gives_the_same_codes_in_every_part(cells, adata):
    donors = adata.obs["donor"].astype(str)
    for part in cells.split(np.float32(0.5), by="donor"):
        named = part.assign(who=donors)
        assert list(named.categories["who"]) == sorted(set(donors))
        codes = named.fetch(range(len(part)))["who"].numpy()
        assert list(named.labels("who", codes)) == list(part.obs["donor"])


def test_labels_are_not_weights(cells):
    with pytest.raises(TypeError, match="balance="):
        cells.sample(weights="donor")


def test_collect_takes_a_dict_of_lists(cells):
    index = [batch["index"] for batch in cells.shuffle(seed=0).batch(256)]
    found = cells.collect({"twice": [2 * rows for rows in index]}, index)
    assert found["twice"].tolist() == list(range(0, 1200, 2))


GLOBAL_LIMIT = 3


@pytest.mark.parametrize("kind", [list, tuple, set, np.array, pd.Index, pd.Series])
def test_a_query_sees_the_callers_local_and_global_variables(kind):
    cells = cellpipes.indexed(np.arange(6)).assign(n=np.arange(6))
    wanted, options = kind([1, 2, 4]), {"least": 2}  # noqa: F841
    found = cells.subset("n in @ wanted and @options['least'] <= n < @GLOBAL_LIMIT")
    assert found.obs["n"].tolist() == [2]
