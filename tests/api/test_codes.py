"""A label keeps its code through `assign` and `join`, and codes and rows lead back to labels and cells."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import cellpipes

BARCODES = [f"c{row}" for row in range(8)]
DRUGS = list("cabcabca")


def opened(columns=None, **options):
    obs = {"drug": pd.Categorical(DRUGS, list("cab")), "depth": np.arange(8.0), **(columns or {})}
    return cellpipes.open(anndata.AnnData(np.ones((8, 2), "f4"), pd.DataFrame(obs, BARCODES)), **options)


def codes(cells, key):
    return cells.fetch(range(len(cells)))[key].tolist()


@pytest.mark.parametrize(
    ("columns", "options", "labels"),
    [
        (None, {"obs": "drug"}, "cab"),
        (None, {}, "cab"),
        ({"drug": DRUGS}, {}, "abc"),
        (None, {"obs": "drug", "categories": {"drug": list("bxac")}}, "bxac"),
        (None, {"categories": {"drug": list("bxac")}}, "bxac"),
    ],
)
def test_a_replaced_column_keeps_its_codes(tmp_path, columns, options, labels):
    cells, given = opened(columns, **options).subset("drug == 'a'"), ["b", "new", "c"]
    assert codes(cells.assign(drug="b"), "drug") == [labels.index("b")] * 3
    series = pd.Series(given, cells.obs.index, name="drug")
    series.to_csv(tmp_path / "t.csv")
    for changed in (
        *(cells.assign(drug=values) for values in (given, series, pd.Categorical(given))),
        cells.assign(drug="new").assign(drug=lambda obs: series),
        cells.join(series),
        cells.join(tmp_path / "t.csv"),
    ):
        assert list(changed.categories["drug"]) == [*labels, "new"]
        assert codes(changed, "drug") == [labels.index("b"), len(labels), labels.index("c")]
        assert changed.obs["drug"].tolist() == given


def test_unknown_and_missing_labels_keep_the_code_minus_one():
    cells = opened(obs="drug", categories={"drug": ["b", "a"]}, unknown="missing")
    assert codes(cells.assign(drug=DRUGS), "drug") == codes(cells, "drug") == [-1, 1, 0] * 2 + [-1, 1]
    assert codes(opened(obs="drug").assign(drug=np.nan), "drug") == [-1] * 8


@pytest.mark.parametrize("labels", [[10, 2], ["10", "2"], ["1.10", "1.1"], np.float32([0.3, 0.1])], ids=str)
@pytest.mark.parametrize("obs", ["c", ()])
def test_labels_that_are_numbers_keep_their_codes_through_a_file(tmp_path, labels, obs):
    cells = opened({"c": pd.Categorical.from_codes([0, 1, -1, 1] * 2, labels)}, obs=obs)
    cells.obs[["c"]].to_csv(tmp_path / "t.csv")
    joined = cells.join(tmp_path / "t.csv")
    assert (codes(joined, "c"), len(joined.categories["c"])) == ([0, 1, -1, 1] * 2, 2)


def test_numbers_are_labels_only_where_that_is_clear():
    doses = {"dose": pd.Categorical([10.0, 0.1] * 4)}
    cells = opened(doses, obs=["dose", "drug"])
    assert codes(cells.assign(dose=10), "dose") == codes(cells.assign(dose="10"), "dose") == [1] * 8
    assert codes(cells.assign(dose=pd.Categorical([5, 0.1] * 4)), "dose") == [2, 0] * 4
    with pytest.raises(TypeError, match="another name"):
        cells.assign(dose=lambda obs: np.log10(obs["dose"].astype(float)))
    assert codes(cells.assign(drug=7), "drug") == [7] * 8
    assert (
        codes(opened(doses).assign(dose=lambda obs: obs["dose"].astype(float) * 10), "dose") == [100, 1] * 4
    )
    fixed = opened(obs="depth", categories={"depth": range(7, -1, -1)})
    assert codes(fixed.assign(depth=np.arange(1, 9)), "depth") == [6, 5, 4, 3, 2, 1, 0, 8]


@pytest.mark.parametrize(
    "function",
    [
        lambda obs: obs["drug"].str.upper(),
        lambda obs: obs["drug"].str.upper().astype("category"),
        lambda obs: [drug.upper() for drug in obs["drug"]],
        lambda obs: obs["copy"].str.upper(),
        lambda obs: pd.Categorical(obs["drug"].str.upper(), list("ABC")),
    ],
)
def test_a_function_gives_the_same_codes_in_every_part(function):
    cells = opened().assign(copy=DRUGS)
    for part in (*cells.split(0.5, by="drug"), cells.subset([2, 0]), cells.split(0.5)[0].subset([0])):
        assigned = part.assign(y=function)
        assert list(assigned.categories["y"]) == list("ABC")
        assert codes(assigned, "y") == ["abc".index(drug) for drug in part.obs["drug"]]


def test_a_function_may_use_the_column_of_an_earlier_one():
    cells = opened()
    for part in (*cells.split(0.5, by="drug"), cells.subset("drug == 'c'")):
        assigned = part.assign(drug=lambda obs: obs["drug"].str.upper(), y=lambda obs: obs["drug"] + "!")
        assert list(assigned.categories["y"]) == ["A!", "B!", "C!"]
        expected = ["abc".index(drug) for drug in part.obs["drug"]]
        assert codes(assigned, "y") == codes(pickle.loads(pickle.dumps(assigned)), "y") == expected
    doubled = cells.split(0.5, by="drug")[0].assign(twice=lambda obs: 2 * obs["depth"])
    with pytest.raises(ValueError, match=r"before \.split\(\)"):
        doubled.assign(y=lambda obs: obs["twice"] - obs["twice"].mean())


def test_a_held_out_subset_agrees_with_the_parts_of_the_rest():
    cells = opened()
    for part in (cells.subset("drug == 'a'"), *cells.subset("drug != 'a'").split(0.5, by="drug")):
        assert list(part.assign(y=lambda obs: obs["drug"].str.upper()).categories["y"]) == list("ABC")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda obs: [{"a": "one", "b": "two"}[drug] for drug in obs["drug"]], r"KeyError\('c'\)"),
        (lambda obs: obs["late"].map({"a": "one", "b": "two"}), r"KeyError\('late'\)"),
        (lambda obs: obs["drug"].map({"a": "one", "b": "two"}).astype(str) + "!" * (len(obs) > 5), "other"),
    ],
)
def test_a_function_that_cannot_number_all_cells_labels_is_refused(function, cause):
    subset = opened().subset("drug != 'c'").assign(late=list("ababa"))
    for part in (subset, *subset.split(0.5, by="drug")):
        with pytest.raises(ValueError, match=rf"{cause}.*function\(cells.obs\)"):
            part.assign(y=function)
    for part in subset.assign(y=function(subset.obs)).split(0.5, by="drug"):
        assert list(part.categories["y"]) == ["one", "two"]


def test_a_function_that_gives_a_subset_no_new_label_may_read_any_column():
    subset = opened(obs="drug").subset("drug != 'c'").assign(hidden=[True, False, False, False, True])
    assert codes(subset.assign(drug=lambda obs: obs["drug"].mask(obs["hidden"])), "drug") == [-1, 2, 1, 2, -1]


def test_a_function_is_not_numbered_from_the_old_values_of_a_replaced_column():
    subset = opened().subset("drug != 'a'").assign(drug="b")
    with pytest.raises(ValueError, match=r"KeyError\('drug'\)"):
        subset.assign(y=lambda obs: obs["drug"].str.upper())


def test_a_function_on_a_subset_does_not_read_the_obs_of_a_huge_source():
    few = cellpipes.indexed(range(10**9)).subset([0, 1])
    with pytest.raises(ValueError, match="more than the limit"):
        few.assign(y=lambda obs: ["a"] * len(obs))
    assert few.assign(y=lambda obs: obs.index * 2).obs["y"].tolist() == [0, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda obs: (obs["depth"] - obs["depth"].mean()) / obs["depth"].std(),
        lambda obs: pd.qcut(obs["depth"], 2),
        lambda obs: pd.factorize(obs["depth"])[0],
    ],
)
def test_a_function_of_all_rows_is_refused_on_a_split_and_computed_on_a_subset(function):
    with pytest.raises(ValueError, match=r"before \.split\(\)"):
        opened().split(0.5, by="drug")[0].assign(y=function)
    subset = opened().subset("depth > 3")
    expected = pd.Series(function(subset.obs))
    expected = expected.cat.codes if expected.dtype == "category" else expected
    np.testing.assert_allclose(codes(subset.assign(y=function), "y"), expected, rtol=1e-6)


def test_a_function_within_groups_that_a_split_keeps_whole_is_taken():
    def centred(obs):
        return obs["depth"] - obs.groupby("drug", observed=True)["depth"].transform("mean")

    for part in opened().split(0.5, by="drug"):
        np.testing.assert_allclose(codes(part.assign(y=centred), "y"), centred(part.obs))


def test_new_labels_of_one_part_of_a_split_are_refused():
    part = opened().split(0.5, by="drug")[0]
    own = part.obs["drug"].str.upper().rename("y")
    for call in (
        lambda: part.assign(y=own),
        lambda: part.assign(y=own.tolist()),
        lambda: part.assign(drug=own.tolist()),
        lambda: part.join(own),
        lambda: part.assign(n=1).assign(y=lambda obs: obs["n"].astype(str).astype("category")),
    ):
        with pytest.raises(ValueError, match="one part of a split"):
            call()
    listed = pd.Categorical(own, list("CAB"))
    assert codes(part.assign(y=listed), "y") == codes(part.assign(drug=own.str.lower()), "drug")
    assert codes(part.assign(y="train"), "y") == [0] * len(part)


@pytest.mark.parametrize(
    "add",
    [
        lambda cells, labels: cells.assign(y=labels.tolist()),
        lambda cells, labels: cells.assign(drug=labels.to_numpy()),
        lambda cells, labels: cells.assign(y=labels.astype("category")),
        lambda cells, labels: cells.join(labels.rename("y")),
    ],
)
def test_two_subsets_never_give_one_code_different_labels(add):
    cells = opened(obs="drug")
    train, test = cells.subset([1, 2, 3]), cells.subset([5, 6])
    add(train, train.obs["drug"].str.upper())
    with pytest.raises(ValueError, match=r"'B'.* in these cells, but .*'A'.* in another subset"):
        add(test, test.obs["drug"].str.upper())


def test_subsets_that_agree_on_their_codes_may_be_labelled_again():
    cells = opened()
    train, test = cells.subset([1, 2, 3]), cells.subset([5, 6])
    for a, b, c in ("ABC", "XYZ"):
        assert codes(train.assign(y=[c, b, a]), "y") == [2, 1, 0]
        assert codes(test.assign(y=[b, a]), "y") == [1, 0]
        assert codes(test.assign(y=pd.Categorical([c, b], [a, b, c])), "y") == [2, 1]


@pytest.mark.parametrize(("name", "first_code"), [("y", 0), ("drug", 3)])
def test_one_label_for_each_subset_tells_them_apart(name, first_code):
    cells = opened(obs="drug")
    first, second = cells.split(0.5)
    for _ in range(2):  # As when a notebook's cell runs again.
        parts = first.assign(**{name: "train"}), second.assign(**{name: "test"})
        assert codes(parts[0], name) == [first_code] * len(first)
        assert codes(parts[1], name) == [first_code + 1] * len(second)
        both = cellpipes.concat(parts)
        assert list(both.labels(name, codes(both, name))) == ["train"] * len(first) + ["test"] * len(second)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([2**60 + 1, 2**60], BARCODES[:2]),
        pd.array([2**60 + 1, None] * 4, "Int64"),
        [2**60 + 1, None] * 4,
        [2**60 + 1, np.nan] * 4,
        [2**60 + 1, 0.5] * 4,
    ],
)
def test_assigned_ids_are_not_rounded(values):
    with pytest.raises((OverflowError, ValueError), match="round"):
        opened().assign(clone=values)


@pytest.mark.parametrize(
    "call",
    [
        lambda cells, name: cells.batch_sets(1, 2, by=["drug", name]),
        lambda cells, name: cells.sample(balance=name, seed=0).batch(),
    ],
)
def test_cells_with_no_label_are_refused_as_a_group(call):
    cells = opened({"my gene": ["A", None, "B", "A"] * 2}, obs="my gene")
    with pytest.raises(ValueError, match=r"2 of the 8 cells.*subset\('`my gene`.notna\(\)'\)"):
        call(cells, "my gene")
    assert min(min(batch["my gene"]) for batch in call(cells.subset("`my gene`.notna()"), "my gene")) == 0
    with pytest.raises(ValueError, match=r"3 of the 8 cells.*isin\(cells.categories"):
        call(opened(obs="drug", categories={"drug": ["a", "b"]}, unknown="missing"), "drug")


def test_cells_with_no_label_and_no_weight_are_not_drawn():
    cells = opened({"gene": ["A", None, "B", "A"] * 2}, obs="gene")
    (batch,) = cells.sample(100, balance="gene", weights=cells.obs["gene"].notna(), seed=0).batch()
    assert set(batch["gene"].tolist()) == {0, 1}


def test_labels_keep_missing_ones_missing():
    genes = pd.Categorical(["A", None, "B", "A"] * 2, ["B", "A"])
    cells = opened({"gene": genes}, obs="gene")
    found = cells.fetch(range(8))["gene"]
    assert cells.labels("gene", found).equals(genes)
    assert pd.isna(cells.labels("gene", found.reshape(2, 4))).tolist() == [[False, True, False, False]] * 2
    assert (cells.labels("gene", found[0]), len(cells.labels("gene", []))) == ("A", 0)
    for key, wrong, error in [("gene", [2], ValueError), ("gene", [0.5], TypeError), ("drug", [0], KeyError)]:
        with pytest.raises(error, match="code"):
            cells.labels(key, wrong)


@pytest.mark.parametrize("rows", [slice(None), [1, 4, 6], [6, 1, 4], [4, 1, 4]], ids=str)
def test_positions_lead_to_the_batchs_cells(rows):
    cells = opened().subset(rows) if isinstance(rows, list) else opened()
    (batch,) = cells.shuffle(0).batch()
    held = np.arange(8)[rows].tolist()
    assert cells.positions(batch["index"]).tolist() == [held.index(row) for row in batch["index"].tolist()]
    assert cells.positions(torch.tensor([[1], [4]])).tolist() == [[held.index(1)], [held.index(4)]]
    for absent in {-1, 0, 7, 8, 2**32 + 1} - set(held):
        with pytest.raises(ValueError, match="not among these cells"):
            cells.positions([absent])
