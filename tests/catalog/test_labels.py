import pickle

import numpy as np
import pandas as pd
import pytest

import cellpipes
from tests.catalog.samples import column, labels, make, multi, save

NAN = np.nan
# The column as stored, the kind of number that it gives, its values, and its categories.
COLUMNS = {
    "categorical": (pd.Categorical(["T", None, "B"], ["T", "NK", "B"]), "i", [0, -1, 2], ["T", "NK", "B"]),
    "clusters": (pd.Categorical([10, 2, 10], [10, 2]), "i", [0, 1, 0], [10, 2]),
    "strings": (["z", "é", "a"], "i", [1, 2, 0], ["a", "z", "é"]),
    "nullable strings": (pd.array(["z", None, "a"], "string"), "i", [1, -1, 0], ["a", "z"]),
    "integers": ([-129, 2**40, 0], "i", [-129, 2**40, 0], None),
    "unsigned": (np.array([255, 0, 128], "u1"), "i", [255, 0, 128], None),
    "bools": ([True, False, True], "b", [True, False, True], None),
    "floats": ([0.5, NAN, 2], "f", [0.5, NAN, 2], None),
    "nullable integers": (pd.array([1, None, 3], "Int64"), "f", [1, NAN, 3], None),
    "nullable bools": (pd.array([True, None, False], "boolean"), "f", [1, NAN, 0], None),
}


@pytest.mark.parametrize("ending", ["", "h5ad", "zarr"])
def test_every_type_of_column(tmp_path, ending):
    adata = make("abc", **{name: case[0] for name, case in COLUMNS.items()})
    cells = cellpipes.open(save(adata, tmp_path / f"a.{ending}") if ending else adata, obs=list(COLUMNS))
    for name, (_, kind, values, categories) in COLUMNS.items():
        found = column(cells, name)
        assert found.dtype.kind == kind, name
        assert kind != "f" or found.dtype == np.float32
        np.testing.assert_array_equal(found, values, name)
        assert categories == (list(cells.categories[name]) if name in cells.categories else None)


def stacked(*columns, **options):
    parts = [make("ab") if each is None else make("ab", c=each) for each in columns]
    return cellpipes.open(parts, obs="c", **options)


@pytest.mark.parametrize(
    ("columns", "categories", "codes"),
    [
        ([pd.Categorical(["B", "T"]), pd.Categorical(["NK", None], ["NK", "T"])], "B T NK", [0, 1, 2, -1]),
        ([["T", "B"], ["NK", "A"]], "A B NK T", [3, 1, 2, 0]),
        ([pd.Categorical(["B", "T"], ["T", "B"]), ["NK", "A"]], "T B A NK", [1, 0, 3, 2]),
        ([[NAN, NAN], ["T", "B"], None], "B T", [-1, -1, 1, 0, -1, -1]),
        ([[NAN, NAN], pd.Categorical(["T", "B"])], "B T", [-1, -1, 1, 0]),
        ([[1, 2], ["2", "x"], [1.0, NAN]], "1 2 x", [0, 1, 1, 2, 0, -1]),
    ],
)
def test_files_share_one_code_table(columns, categories, codes):
    cells = stacked(*columns)
    assert (list(cells.categories["c"]), column(cells, "c").tolist()) == (categories.split(), codes)


def test_more_labels_than_a_byte_holds():
    cells = stacked(*(pd.Categorical([f"a{i}", f"b{i}"]) for i in range(70)))
    assert column(cells, "c").tolist() == list(range(140))


@pytest.mark.parametrize(
    ("columns", "kind", "values"),
    [
        ([np.array([1, 2], "u1"), [-1, 999]], "i", [1, 2, -1, 999]),
        ([[1, 2], [0.5, NAN]], "f", [1, 2, 0.5, NAN]),
        ([[True, False], [False, True]], "b", [True, False, False, True]),
        ([[True, False], None], "f", [1, 0, NAN, NAN]),
        ([[1, 2], pd.array([None, 4], "Int8")], "f", [1, 2, NAN, 4]),
        ([[1, 2], pd.Categorical([None, None])], "f", [1, 2, NAN, NAN]),
        ([np.array([True, None]), np.array([3, 4], object)], "f", [1, NAN, 3, 4]),
    ],
)
def test_numbers_across_files(columns, kind, values):
    cells = stacked(*columns)
    assert (column(cells, "c").dtype.kind, cells.categories) == (kind, {})
    np.testing.assert_array_equal(column(cells, "c"), values)


def test_obs_keeps_precision_beside_missing_values():
    assert cellpipes.open([make("ab", c=[2**60 + 1, 0]), make("ab")]).obs["c"].iloc[0] == 2**60 + 1


def test_obs_has_the_batch_keys_beside_the_stored_columns():
    obs = cellpipes.open([make("a", n=[1]), make("a", m=[2.5])], obs={"y": "n"}, source="file").obs
    assert list(obs) == ["n", "m", "y", "file"]
    assert obs.iloc[0][["y", "file"]].tolist() == [1, "AnnData 0"]
    assert obs["m"].isna().tolist() == [True, False]


def test_fractions_and_text_are_not_mixed():
    with pytest.raises(ValueError, match="'c' holds numbers in AnnData 0, but text in AnnData 1"):
        stacked([0.5, 1.0], ["x", "y"])


def test_categories_fix_the_codes():
    columns = pd.Categorical(["B", "T"], ["unused", "B", "T"]), ["NK", None]
    fixed = stacked(*columns, categories={"c": ["T", "NK", "x", "B"]})
    assert column(fixed, "c").tolist() == [3, 0, 1, -1]
    with pytest.raises(ValueError, match=r"'c' has labels that are not in its categories: 'NK'.*missing"):
        stacked(*columns, categories={"c": ["T", "B"]})
    lenient = stacked(*columns, categories={"c": ["T", "B"]}, unknown="missing")
    assert labels(lenient, "c") == ["B", "T", None, None]


@pytest.mark.parametrize("name", ["y", "kind"])
def test_categories_follow_a_renamed_column(name):
    cells = cellpipes.open(make("ab", kind=["B", "T"]), obs={"y": "kind"}, categories={name: iter("TB")})
    assert column(cells, "y").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        ([7, 3], [3, 7]),
        ([7.0, 3.0], [3, 7]),
        (np.array([0.1, 0.3], "f4"), [0.3, 0.1]),
        ([True, False], [False, True]),
        (["7", "3"], [3, 7]),
        ([7.0, 3.0], ["3", "7"]),
        (pd.array([7, 3], "Int64"), np.array([3, 7])),
    ],
)
def test_categories_encode_numbers(values, categories):
    assert column(stacked(values, categories={"c": categories}), "c").tolist() == [1, 0]


def test_categories_that_match_nothing_warn():
    with pytest.warns(UserWarning, match="every code is -1"):
        stacked(["a", "b"], categories={"c": [1, 2]}, unknown="missing")


@pytest.mark.parametrize(
    ("values", "categories", "message"),
    [
        (["a"], ["a", "a"], "repeat 'a'"),
        (["a"], ["a", None], "missing value"),
        (["a"], "ab", "must be a list"),
        (["a"], {"a", "b"}, "must be a list"),
        (pd.to_datetime(["2020-01-01"]), None, "holds datetime"),
        ([[1], [2]], None, "neither numbers nor labels"),
        (np.array([2**63], "u8"), None, "too large"),
    ],
)
def test_what_cannot_be_encoded(values, categories, message):
    adata = make("ab"[: len(values)], c=values)
    with pytest.raises((ValueError, TypeError, OverflowError), match=f"'c'.*{message}"):
        cellpipes.open(adata, obs="c", categories=categories and {"c": categories})


def test_later_changes_to_the_users_obs_do_not_move_labels():
    adata = make("abc", n=[3, 1, 2])
    cells = cellpipes.open(adata, obs="n")
    adata.obs.sort_values("n", inplace=True)
    assert cells.obs["n"].to_dict() == {"a": 3, "b": 1, "c": 2}
    assert column(cells, "n").tolist() == [3, 1, 2]


@pytest.mark.parametrize("ending", ["", "h5mu", "zarr"])
def test_a_modality_in_a_dict_has_the_global_columns(tmp_path, ending):
    mdata = multi(atac=make("ecb", "pq", depth=[7, 8, 9]), rna=make("abcd", own=[1, 2, 3, 4]))
    mdata.obs["donor"] = pd.Categorical([barcode.upper() for barcode in mdata.obs_names], list("EDCBA"))
    mdata.obs["age"] = [ord(barcode) for barcode in mdata.obs_names]
    data = save(mdata, tmp_path / f"cells.{ending}") if ending else mdata

    alone = pickle.loads(pickle.dumps(cellpipes.open({"rna": data}, obs=["donor", "own"])))
    assert column(alone, "donor").tolist() == [4, 3, 2, 1]
    for ages in (alone.obs["age"], column(cellpipes.open({"rna": data}, obs="age"), "age")):
        assert (ages.tolist(), ages.dtype.kind) == ([97, 98, 99, 100], "i")
    assert list(alone.obs["rna:donor"]) == list("ABCD")
    assert "atac:depth" not in alone.obs
    with pytest.raises(KeyError, match="no obs column 'atac:depth'"):
        alone.batch(by="atac:depth")
    both = cellpipes.open({"rna": data, "atac": data}, obs="donor")
    assert labels(both, "donor") == list("ABCDE")
    mixed = cellpipes.open({"prot": make("fb"), "rna": data}, obs="donor")
    assert labels(mixed, "donor") == [None, "B", "A", "C", "D"]


def test_a_modality_in_a_dict_matches_a_stale_global_obs_by_barcode():
    mdata = multi(rna=make("abc"))
    mdata.obs["donor"] = list("ABC")
    mdata.mod["rna"] = make("cxa")
    assert labels(cellpipes.open({"gex": mdata}, obs="donor"), "donor") == ["C", None, "A"]


def test_a_modality_in_a_dict_does_not_guess_among_repeated_global_barcodes():
    mdata = multi(axis=1, old=make("ab"), new=make("bc"))
    mdata.obs["age"] = range(mdata.n_obs)
    assert len(cellpipes.open({"new": mdata})) == 2
    with pytest.raises(ValueError, match="'b' repeats"):
        cellpipes.open({"new": mdata}, obs="age")


def test_a_dict_of_codes_is_not_taken_for_a_list_of_labels():
    with pytest.raises(TypeError, match=r"sorted\(codes, key=codes.get\)"):
        cellpipes.open(make("ab", kind=["B", "T"]), obs="kind", categories={"kind": {"B": 1, "T": 0}})


def test_a_dose_is_one_label_in_float32_and_float64():
    narrow, wide = np.float32([0.1, 0.3]), np.float64([0.3, 0.1])
    stored = cellpipes.open([make("ab", dose=pd.Categorical(each)) for each in (narrow, wide)], obs="dose")
    assert labels(stored, "dose") == [0.1, 0.3, 0.3, 0.1]
    for doses in (wide, narrow[::-1].tolist()):
        items = [make("ab", dose=each) for each in (narrow, wide)]
        fixed = cellpipes.open(items, obs="dose", categories={"dose": doses}, unknown="missing")
        assert column(fixed, "dose").tolist() == [1, 0, 0, 1]
    ids = make("ab", id=[2.0**24, 2.0**24 + 1])
    fixed = cellpipes.open(ids, obs="id", categories={"id": [2.0**24]}, unknown="missing")
    assert column(fixed, "id").tolist() == [0, -1]


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(
    ("columns", "dtype"),
    [
        ([pd.array([2**24 + 1, None], "Int64")], "f8"),
        ([pd.array([-(2**24) - 1, 3], "Int32")], "f8"),
        ([pd.array([2**24, None], "Int64")], "f4"),
        ([pd.array([2**60 + 1, 3], "Int64")], "i8"),
        ([[2**24 + 1, NAN]], "f8"),
        ([[2**24 + 1, 3], None], "f8"),
        ([[2**24 + 1, 3], np.float32([1, NAN])], "f8"),
        ([[2.0**60 + 256, 2.0**60]], "f8"),
        ([[1e300, 0.5]], "f8"),
        ([[np.inf, 0.5]], "f4"),
    ],
    ids=str,
)
def test_whole_numbers_reach_a_batch_exactly(tmp_path, columns, dtype):
    parts = [make("ab") if each is None else make("ab", c=each) for each in columns]
    cells = cellpipes.open([save(part, tmp_path / f"{i}.h5ad") for i, part in enumerate(parts)], obs="c")
    (batch,) = cells.assign(again=cells.obs["c"].array).batch(4)
    expected = [value for each in columns for value in ([NAN] * 2 if each is None else each)]
    for found in (batch["c"].numpy(), batch["again"].numpy()):
        assert found.dtype == dtype
        np.testing.assert_array_equal(found, [NAN if pd.isna(value) else value for value in expected])


def test_fractions_stay_float32():
    assert column(cellpipes.open(make("abc", c=[0.1, 2**24 + 1.5, NAN]), obs="c"), "c").dtype == np.float32


def test_integers_that_no_float_holds_are_not_rounded_in_silence():
    for columns in ([[2**60 + 1, 0], None], [pd.array([2**60 + 1, None], "Int64")]):
        with pytest.raises(OverflowError, match="round its largest integers"):
            stacked(*columns)
    ids = [2**60, 2**60 + 1]
    assert column(stacked(ids[::-1], None, categories={"c": ids}), "c").tolist() == [1, 0, -1, -1]
    with pytest.raises(ValueError, match="no one type holds all its integers"):
        stacked(pd.Categorical(ids), pd.Categorical([0.5, 1]))
    with pytest.raises(ValueError, match="no one type holds all its integers"):
        stacked([2**60 + 1, 0], [0.5, 1])
