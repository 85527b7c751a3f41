"""Opening parquet files: the known layouts, any other, and what a file can get wrong."""

import pickle
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import cellpipes
from cellpipes.formats import Parquet
from tests.parquet.atlases import N_GENES, as_lists, counts, pa, pq, read_all, write, write_orion, write_tahoe

VALUES = counts(120)
NAMES = [f"G{i}" for i in range(N_GENES)]


@pytest.fixture(scope="module")
def tahoe(tmp_path_factory):
    return write_tahoe(tmp_path_factory.mktemp("tahoe"), VALUES)


@pytest.mark.parametrize("way", ["folder", "data", "list", "glob", "described"])
def test_tahoe_gives_its_counts_and_labels(tahoe, way):
    genes = tahoe / "metadata" / "gene_metadata.parquet"
    described = {"features": "genes", "values": "expressions", "barcode": "BARCODE_SUB_LIB_ID", "marker": 1}
    source = {
        "folder": tahoe,
        "data": tahoe / "data",
        "list": sorted((tahoe / "data").iterdir()),
        "glob": f"{tahoe}/data/train-*.parquet",
        "described": Parquet(f"{tahoe}/data/*", var=genes, token="token_id", **described),
    }[way]
    cells = pickle.loads(pickle.dumps(cellpipes.open(source, obs="plate")))
    np.testing.assert_array_equal(read_all(cells), VALUES)
    assert cells.fetch([119, 0, 31])["plate"].tolist() == [3, 0, 1]
    assert list(cells.var["X"].index) == NAMES
    assert list(cells.obs.columns) == ["drug", "plate"]
    assert list(cells.obs["drug"].items()) == [(f"c{row}", f"drug {row % 3} ") for row in range(120)]


def test_one_file_finds_the_genes_and_can_name_them_by_id(tahoe):
    cells = cellpipes.open(tahoe / "data" / "train-00001-of-00004.parquet", var_names="ensembl_id")
    np.testing.assert_array_equal(read_all(cells), VALUES[30:60])
    assert cells.var["X"].index[0] == "EG0"


def test_orion_gives_its_counts_and_labels(tmp_path):
    cells = cellpipes.open(write_orion(tmp_path, VALUES), obs="pass_guide_filter")
    np.testing.assert_array_equal(read_all(cells), VALUES)
    assert cells.fetch([0, 1])["pass_guide_filter"].numpy().dtype == np.int64
    assert (cells.obs.index[-1], cells.var["X"].index[-1]) == ("c119", "E39")


def test_a_marker_in_orion_is_not_taken_for_a_gene(tmp_path):
    with pytest.raises(
        ValueError, match=r"Row 0 of .*Batch2.parquet has the count -2.0 for token 1.*marker="
    ):
        read_all(cellpipes.open(write_orion(tmp_path, VALUES, marked=True)))
    genes = tmp_path / "metadata" / "gene_metadata.parquet"
    source = Parquet(tmp_path, features="gene_token_id", values="gene_expression", var=genes, marker=1)
    np.testing.assert_array_equal(read_all(cellpipes.open(source)), VALUES)


def open_lists(tmp_path, features, values, var=NAMES, others=None, **options):
    path = write(
        tmp_path / "cells.parquet", {**(others or {}), "f": features, "v": values}, row_group_size=50
    )
    return cellpipes.open(Parquet(path, features="f", values="v", var=var, **options))


@pytest.mark.parametrize(
    ("tokens", "var", "options"),
    [
        (range(N_GENES), NAMES, {}),
        (NAMES, NAMES, {}),
        (NAMES, pd.DataFrame({"symbol": NAMES}), {}),
        (range(5, 45), pd.DataFrame({"f": range(5, 45)}, index=NAMES), {}),
        (range(5, 45), pd.DataFrame({"id": np.arange(5.0, 45), "symbol": NAMES}), {"token": "id"}),
        (
            np.arange(-9, 31) << 33,
            pd.DataFrame({"id": np.arange(-9, 31) << 33}, index=NAMES),
            {"token": "id"},
        ),
        (range(5, 45), pd.DataFrame({"id": range(5, 45), "symbol": NAMES}).set_index("id"), {"token": "id"}),
    ],
)
def test_features_are_row_numbers_names_or_tokens(tmp_path, tokens, var, options):
    cells = open_lists(tmp_path, *as_lists(VALUES, tokens), var, **options)
    np.testing.assert_array_equal(read_all(cells), VALUES)
    assert (list(cells.var["X"].index), cells.obs.index[7]) == (NAMES, "7")


def test_a_table_with_tokens_is_not_read_by_position_unasked(tmp_path):
    var = pd.DataFrame({"token_id": range(3, 43)}, index=NAMES)
    with pytest.raises(ValueError, match="Pass token='token_id'"):
        open_lists(tmp_path, [[3]], [[1]], var)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "tokens", "values"),
    [
        (pa.large_list, pa.uint16(), pa.int32()),
        (pa.list_, pa.int8(), pa.float64()),
        (pa.list_, pa.int32(), pa.float16()),
        (lambda entries: pa.list_(entries, 2), pa.uint64(), pa.uint8()),
    ],
)
def test_any_types_of_list_are_read_after_nested_columns(tmp_path, kind, tokens, values):
    numbers = list(np.array([[1, 2], [3, 4], [5, 6]], values.to_pandas_dtype()))
    lists = pa.array([[1, 0], [2, 2], [3, 4]], kind(tokens)), pa.array(numbers, kind(values))
    cells = open_lists(tmp_path, *lists, list("abcde"), {"nested": [{"x": 1, "y": [2]}] * 3})
    assert read_all(cells).tolist() == [[2, 1, 0, 0, 0], [0, 0, 7, 0, 0], [0, 0, 0, 5, 6]]
    assert read_all(cells.subset([2])).tolist() == [[0, 0, 0, 5, 6]]


@pytest.mark.parametrize("has_statistics", [True, False])
def test_obs_keeps_its_types_over_files_that_differ(tmp_path, has_statistics):
    lists = {"f": [[0], [1]], "v": [[1], [2]]}
    first = pd.DataFrame(lists | {"n": [1, 2**60 + 1], "kind": pd.Categorical(["b", "a"])}, index=["w", "x"])
    second = pd.DataFrame(lists | {"n": pd.array([3, None]), "kind": None, "ok": True}, index=["y", "z"])
    first.to_parquet(tmp_path / "1.parquet", write_statistics=has_statistics)
    for name in ("0", "2"):
        first[:0].to_parquet(tmp_path / f"{name}.parquet")
    second.assign(v=[[0.5], [2]]).to_parquet(tmp_path / "3.parquet", write_statistics=has_statistics)
    cells = cellpipes.open(Parquet(tmp_path, features="f", values="v", var=["a", "b"]))
    assert cells.obs.astype(object).where(cells.obs.notna(), None).to_dict("split") == {
        "index": list("wxyz"),
        "columns": ["n", "kind", "ok"],
        "data": [[1, "b", None], [2**60 + 1, "a", None], [3, None, True], [None, None, True]],
    }
    assert cells.subset([0]).obs["n"].dtype == cells.obs["n"].dtype
    assert read_all(cells).sum(axis=1).tolist() == [1, 2, 0.5, 2]


@pytest.mark.parametrize(
    ("features", "values", "message"),
    [
        ([0, 40], [1, 1], "lists the feature 40, which is not in var"),
        ([0, -1], [1, 1], "lists the feature -1, which"),
        ([0, 2**32 + 1], [1, 1], "lists the feature 4294967297, which"),
        (None, [], "has null in place of a list in 'f'"),
        ([], None, "has null in place of a list in 'v'"),
        ([0, None], [1, 1], "has a null within its list in 'f'"),
        ([0, 1], [None, 1], "has a null within its list in 'v'"),
        ([0, 1], [1], "has lists out of step: 2 entries in 'f', but 1 in 'v'"),
    ],
)
def test_a_bad_row_is_named_and_can_be_left_out(tmp_path, features, values, message):
    lists = as_lists(VALUES, range(N_GENES))
    lists[0][77], lists[1][77] = features, values
    cells = open_lists(tmp_path, *lists)
    with pytest.raises(ValueError, match=rf"Row 77 of .*cells.parquet {message}"):
        read_all(cells.subset(slice(1, None, 2)))
    is_good = np.arange(120) != 77
    np.testing.assert_array_equal(read_all(cells.subset(is_good)), VALUES[is_good])


@pytest.mark.parametrize(
    ("tokens", "marker", "unknown"),
    [
        ([3, 4, 5], 1, 2),
        ([3, 4, 5], 1, 1),
        ([5, 0, 3], 1, -1),
        ([5, 0, 3], 1, 9),
        (list("abc"), "<cls>", "d"),
    ],
)
def test_a_marker_is_dropped_only_where_it_comes_first(tmp_path, tokens, marker, unknown):
    a, b, c = tokens
    features = [[marker, c, a], [marker], [], [b], [marker, a, unknown]]
    values = [[-2.0, 1, 2], [-2], [], [-3], [-2, 1, 1]]
    cells = open_lists(tmp_path, features, values, pd.DataFrame({"f": tokens}), marker=marker)
    assert read_all(cells.subset(slice(4))).tolist() == [[2, 0, 1], [0, 0, 0], [0, 0, 0], [0, -3, 0]]
    with pytest.raises(ValueError, match=rf"Row 4 of .* lists the feature {unknown!r}, which is not in var"):
        read_all(cells)


def test_rows_far_longer_than_the_others_of_their_group_are_read(tmp_path):
    values = np.zeros((100, N_GENES), np.float32)
    values[[0, 50, 60]] = 1 + VALUES[-3:]
    values[0, 1:] = 0
    cells = open_lists(tmp_path, *as_lists(values, range(N_GENES)))
    np.testing.assert_array_equal(cells.fetch([0, 50, 60])["X"].to_dense(), values[[0, 50, 60]])


@pytest.mark.parametrize(
    ("features", "values", "options", "error", "message"),
    [
        ([1], [[1]], {}, TypeError, "'f' of .* holds int64, but .* lists of integers"),
        ([[1.0]], [[1]], {}, TypeError, "must hold lists of integers"),
        ([[1]], [["1"]], {}, TypeError, "not lists of numbers"),
        ([[1]], [[1]], {"barcode": "id"}, ValueError, "has no column 'id' to name the cells"),
        ([[1]], [[1]], {"token": "id"}, KeyError, "var has no column 'id' for token="),
        ([[1]], [[1]], {"var": pd.DataFrame({"f": [1, 1]})}, ValueError, "lists 1 for several features"),
    ],
)
def test_a_wrong_description_is_refused_on_opening(tmp_path, features, values, options, error, message):
    with pytest.raises(error, match=message):
        open_lists(tmp_path, features, values, **options)


def test_each_file_is_checked_on_opening(tahoe, tmp_path):
    copy = shutil.copytree(tahoe, tmp_path / "copy")
    last = copy / "data" / "train-00003-of-00004.parquet"
    whole = last.read_bytes()
    pq.write_table(pq.read_table(last).drop_columns("expressions"), last)
    with pytest.raises(ValueError, match=r"train-00003.* must have one column 'expressions'"):
        cellpipes.open(copy)
    last.write_bytes(whole[:-100])
    with pytest.raises(ValueError, match=r"train-00003.* cannot be read as parquet.*download it again"):
        cellpipes.open(copy)
    (copy / "metadata" / "gene_metadata.parquet").unlink()
    with pytest.raises(FileNotFoundError, match=r"layout of Tahoe-100M.*metadata/gene_metadata.parquet"):
        cellpipes.open(copy)


def test_a_file_that_changes_is_not_read(tmp_path):
    cells = cellpipes.open(write_tahoe(tmp_path, VALUES))
    write_tahoe(tmp_path, counts(120, seed=1))
    with pytest.raises(OSError, match="has changed since it was opened"):
        read_all(cells)


def test_other_parquet_files_get_advice(tahoe, tmp_path):
    with pytest.raises(ValueError, match=r"lists are \['f', 'v'\]: open cellpipes.formats.Parquet"):
        cellpipes.open(write(tmp_path / "cells.pq", {"f": [[1]], "v": [[1]]}))
    with pytest.raises(ValueError, match=r"no list of features.*\.join\(\)"):
        cellpipes.open(tahoe / "metadata" / "obs_metadata.parquet")
    with pytest.raises(ValueError, match="is not in a known format"):
        cellpipes.open(tahoe / "metadata")
    with pytest.raises(FileNotFoundError, match="absent"):
        cellpipes.open(Parquet(tmp_path / "absent.parquet", features="f", values="v", var=NAMES))


def test_without_pyarrow_the_error_gives_the_command(tahoe, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[parquet\]'"):
        cellpipes.open(tahoe)


@pytest.mark.parametrize(
    "var", [{"a": 1, "b": 0}, {1: "a", 0: "b"}, {"a", "b"}, pd.Series([1, 0], index=["a", "b"])]
)
def test_a_vocabulary_is_not_taken_for_a_list_of_names(tmp_path, var):
    with pytest.raises(TypeError, match='token="token"'):
        open_lists(tmp_path, [[0]], [[5]], var)


def test_a_series_of_names_may_be_indexed_by_token(tmp_path):
    names = pd.Series(["a", "b"], index=[1, 0])
    with pytest.raises(ValueError, match="token='index'"):
        open_lists(tmp_path, [[0]], [[5]], names)
    for var, token, expected in ((names, "index", [0, 5]), (names.reset_index(drop=True), None, [5, 0])):
        cells = open_lists(tmp_path, [[0]], [[5]], var, token=token)
        assert (list(cells.var["X"].index), read_all(cells).tolist()) == (["a", "b"], [expected])


@pytest.mark.parametrize(
    ("feature", "var"), [(1, pd.DataFrame({"f": ["a", "b"]})), ("b", pd.DataFrame({"f": [7, 8]}, ["a", "b"]))]
)
def test_a_column_of_the_same_name_but_another_type_is_not_the_token(tmp_path, feature, var):
    cells = open_lists(tmp_path, [[feature]], [[5]], var)
    assert (list(cells.var["X"].index), read_all(cells).tolist()) == (["a", "b"], [[0, 5]])


@pytest.mark.parametrize(("feature", "marker"), [(0, "0"), ("G0", 0)])
def test_a_marker_of_the_wrong_type_is_refused(tmp_path, feature, marker):
    with pytest.raises(TypeError, match="can match nothing"):
        open_lists(tmp_path, [[feature]], [[5]], marker=marker)


def test_parts_of_a_filtered_table_open_though_pandas_stores_the_index_of_only_some(tmp_path):
    table = pd.DataFrame({"f": [[0]] * 5, "v": [[1], [2], [3], [4], [5]]})
    table.iloc[[0, 1, 3]].to_parquet(tmp_path / "a.parquet")
    table.iloc[4:].to_parquet(tmp_path / "b.parquet")
    cells = cellpipes.open(Parquet(tmp_path, features="f", values="v", var=["a"]))
    assert (list(cells.obs.index), read_all(cells).ravel().tolist()) == (list("0123"), [1, 2, 4, 5])


def test_a_checkpoint_tells_columns_apart_and_files_with_no_barcodes(tmp_path):
    def loader(names, values="v"):
        source = Parquet([tmp_path / name for name in names], features="f", values=values, var=NAMES)
        return cellpipes.Loader(cellpipes.open(source).batch(1).densify())

    for name, n, rows in (("a", 1, 2), ("b", 2, 2), ("copy of a", 1, 1)):
        columns = {"f": [list(range(n))] * 2, "v": [[n] * n] * 2, "unspliced": [[9] * n] * 2}
        write(tmp_path / name, columns, row_group_size=rows)
    first = loader(["a", "b"])
    next(iter(first))
    state = first.state_dict()
    for other in (loader(["b", "a"]), loader(["a", "b"], "unspliced")):
        with pytest.raises(ValueError, match="other data"):
            other.load_state_dict(state)
    resumed = loader(["copy of a", "b"])
    resumed.load_state_dict(state)
    assert [batch["X"].sum().item() for batch in resumed] == [1, 4, 4]


@pytest.fixture
def sctab(tmp_path):
    (tmp_path / "train").mkdir()
    for number, rows in enumerate(np.split(np.arange(120), [50])):
        table = pd.DataFrame({"X": list(np.float32(VALUES[rows])), "cell_type": rows % 3})
        table.to_parquet(tmp_path / "train" / f"part.{number}.parquet", row_group_size=16)
    pd.DataFrame({"feature_id": NAMES}).to_parquet(tmp_path / "var.parquet")
    return tmp_path / "train"


def test_dense_lists_become_sparse_rows(sctab):
    for source in (sctab, Parquet(sctab, values="X", var=NAMES)):
        cells = cellpipes.open(source, obs="cell_type")
        assert list(cells.var["X"].index) == NAMES
        np.testing.assert_array_equal(read_all(cells), VALUES)
        batch = cells.fetch([119, 0, 31])
        assert batch["cell_type"].tolist() == [2, 0, 1]
        assert len(batch["X"].data) == np.count_nonzero(VALUES[[119, 0, 31]])


def test_dense_lists_need_their_features(sctab):
    with pytest.raises(
        ValueError, match=rf"Row 0 of .*part\.0.* has {N_GENES} values.* {N_GENES - 1} features"
    ):
        cellpipes.open(Parquet(sctab, values="X", var=NAMES[1:])).fetch([0])
    with pytest.raises(ValueError, match="name those with features="):
        cellpipes.open(Parquet(sctab, values="X", var=NAMES, marker=1))
    (sctab.parent / "var.parquet").unlink()
    with pytest.raises(ValueError, match=r"Parquet\(files, values='X', var=\.\.\.\)"):
        cellpipes.open(sctab)
