import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes._statistics import sums
from tests.statistics.samples import assert_statistics, counts, dense, with_gaps


def test_of_the_matrix_as_the_stages_leave_it(data):
    pipe = cellpipes.open(data.copy()).batch(32)
    assert_statistics(pipe.statistics("X"), dense(data.X))
    assert pipe.statistics("X").index.equals(data.var_names)
    genes = ["g30", "MT-2", "g9"]
    pipe = pipe.normalize("X", out="logged").log1p("logged").select("logged", genes).tokenize("X", 4)
    scanpy.pp.normalize_total(data, target_sum=1e4)
    scanpy.pp.log1p(data)
    table = pipe.pin().to("cpu").densify().statistics("logged")
    assert list(table.index) == genes
    assert_statistics(table, dense(data[:, genes].X), rtol=1e-5)
    assert_statistics(pipe.densify(dtype=torch.int32).statistics("logged"), np.trunc(dense(data[:, genes].X)))


def test_order_batches_and_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr("cellpipes._statistics.features._FEWEST_VALUES_IN_PART", 1)
    monkeypatch.setattr("cellpipes._statistics.features._FEWEST_VALUES_IN_ENTRY", 1000)
    cells = cellpipes.open(counts(200, 900))
    starts = [
        cells.shuffle(seed=3).batch(7, drop_last=True),
        cells.sample(10).batch(4),
        cells.batch(16, by="donor"),
        cells.batch_from([[0, 0, 1]]),
        cells.subset(slice(None, None, -1)).batch(64),
    ]
    expected = cells.batch().log1p("X").statistics("X")
    for threads, start in enumerate(starts, 1):
        monkeypatch.setattr("cellpipes._engine.engine.usable_cpus", lambda threads=threads: threads)
        pd.testing.assert_frame_equal(start.log1p("X").statistics("X"), expected, check_exact=True)
    mapped = cells.shuffle().batch(33, drop_last=True).log1p("X").map(dict)
    pd.testing.assert_frame_equal(mapped.statistics("X"), expected, check_exact=True)


@pytest.mark.parametrize("n_groups", [1, 3, 700])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_batches_of_small_counts_and_other_values(monkeypatch, n_groups, dtype):
    monkeypatch.setattr("cellpipes._statistics.passes._BATCH_BYTES", 1 << (22 if n_groups < 700 else 20))
    monkeypatch.setattr("cellpipes._statistics.features._CACHED_ENTRIES", 5000)
    monkeypatch.setattr("cellpipes._statistics.features._LARGE_TABLE_BYTES", 0)
    rng = np.random.default_rng(0)
    values = rng.poisson(1.0, (7000, 520)).astype(dtype)
    values[:, 0], values[:, 1] = 2047, 2047 - values[:, 1]  # The most that a tally holds.
    values[rng.integers(7000, size=400), rng.integers(2, 520, 400)] = [2048, -1, 0.5, 2**32 + 1] * 100
    values[:, -1] += 1e7
    groups = np.arange(7000) % n_groups
    pipe = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(values))).assign(group=groups).batch()
    tables = []
    for threads in (1, 3):
        for module in ("_engine.engine", "_statistics.features"):
            monkeypatch.setattr(f"cellpipes.{module}.usable_cpus", lambda threads=threads: threads)
        tables.append(pipe.statistics("X", by="group"))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    by_group = [values[groups == group].astype(np.longdouble) for group in range(n_groups)]
    for name, expected, rtol in [
        ("total", [own.sum(axis=0) for own in by_group], 0),
        ("n_cells", [(own != 0).sum(axis=0) for own in by_group], 0),
        ("var", [own.var(axis=0, ddof=1) for own in by_group], 1e-13),
    ]:
        np.testing.assert_allclose(tables[0][name], np.concatenate(expected).astype(np.float64), rtol)


class Reusing(torch.utils.data.IterDataPipe):
    values = np.random.default_rng(0).random((8, 50), np.float32)

    def __iter__(self):
        reused = torch.empty(1, 50)
        return ({"X": reused.copy_(torch.from_numpy(row))} for row in self.values)


def test_a_source_may_reuse_its_array():
    table = cellpipes.Batches(Reusing()).statistics("X")
    np.testing.assert_allclose(table["mean"], Reusing.values.mean(axis=0, dtype=np.float64))


def test_by_a_column_that_is_not_in_the_batches(data):
    table = cellpipes.open(data).batch().statistics("X", by="donor")
    assert table.index.names == ["donor", "feature"]
    assert list(table.index.unique("donor")) == ["a", "b", "c"]
    for donor in "abc":
        assert_statistics(table.loc[donor], dense(data[data.obs["donor"] == donor].X))
    expected = scanpy.get.aggregate(data, "donor", "sum").to_df("sum")
    np.testing.assert_array_equal(table["total"].unstack().loc[expected.index, expected.columns], expected)


def test_by_several_columns_with_missing_labels_and_repeated_names(data):
    data.obs.loc[data.obs_names[:30], "donor"] = np.nan
    data.var_names = ["twice", *data.var_names[1:-1], "twice"]
    table = cellpipes.open(data).batch().statistics("X", by=["donor", "day"])
    expected = data.obs.reset_index().groupby(["donor", "day"], dropna=False, observed=True)
    assert len(table) == 8 * 400
    for number, (labels, group) in enumerate(expected):
        part = table.iloc[400 * number : 400 * (number + 1)]
        assert str(part.index[0][:1]) == str(labels[:1])
        assert part.index[0][1] == labels[1]
        assert list(part.index.get_level_values("feature")) == list(data.var_names)
        assert_statistics(part, dense(data.X)[group.index])


def test_a_group_for_each_cell_and_for_each_copy_of_one(data):
    rows = np.tile(np.arange(240), 9)
    cells = cellpipes.open(data).select("X", range(20)).subset(rows).assign(draw=np.arange(len(rows)))
    table = cells.batch().statistics("X", by="draw")
    np.testing.assert_array_equal(table["mean"].to_numpy().reshape(-1, 20), dense(data.X)[rows, :20])
    assert table["var"].isna().all()
    with pytest.raises(ValueError, match="Copies of one cell have different labels"):
        cells.batch().map(dict).statistics("X", by="draw")


def plus_one(key):
    return lambda batch: {**batch, key: batch[key] + 1}


def test_features_that_a_file_did_not_measure_are_left_out(parts):
    cells = cellpipes.open(parts, join="outer", source="file")
    values = with_gaps(parts, cells.var["X"].index)
    assert_statistics(cells.batch().statistics("X"), values)
    assert_statistics(cells.batch().densify().map(plus_one("X")).statistics("X"), values + 1)
    as_scipy = (
        cells.batch().densify().map(lambda batch: {"X": scipy.sparse.csr_array(batch["X"].numpy() + 1)})
    )
    assert_statistics(as_scipy.statistics("X"), values + 1)
    assert_statistics(cells.batch().statistics("X", by="day").loc[1], values[cells.obs["day"] == 1])
    assert_statistics(cells.batch().statistics("X", by="file").iloc[400:], values[150:])
    scaled = cells.batch().scale("X", cells.batch().statistics("X")).statistics("X")
    np.testing.assert_allclose(scaled[["mean", "var"]], [[0, 1]] * 400, atol=1e-5)
    with pytest.raises(ValueError, match="hides which zeros are real"):
        cells.batch().densify().map(lambda batch: {"X": batch["X"][:, :9]}).statistics("X")
    with pytest.warns(UserWarning, match="filled with zeros"):
        pipe = cells.batch().select("X", ["g399", "absent", "g7"], missing="zero")
    assert_statistics(pipe.statistics("X"), with_gaps(parts, ["g399", "absent", "g7"]))


def test_cells_that_lack_the_modality_are_left_out(paired):
    pipe, values = cellpipes.open(paired).batch(50), dense(paired["rna"].X)
    assert_statistics(pipe.statistics("rna"), values)
    assert_statistics(pipe.statistics("protein"), dense(paired["protein"].X))
    scaled = pipe.scale("rna", pipe.statistics("rna"), out="scaled").statistics("scaled")
    np.testing.assert_allclose(scaled[["mean", "var"]], [[0, 1]] * 400, atol=1e-5)
    assert_statistics(pipe.binarize("rna", out="seen").statistics("seen"), 1.0 * (values > 0))
    assert_statistics(pipe.densify().map(plus_one("rna")).filter(bool).statistics("rna"), values + 1)


def test_after_a_map_that_changes_cells_or_features(data):
    pipe, values = cellpipes.open(data).batch(50).densify(), dense(data.X)
    halved = pipe.map(lambda batch: {key: each[1::2] for key, each in batch.items()})
    assert_statistics(
        halved.statistics("X", by="donor").loc["a"], values[1::2][data.obs["donor"][1::2] == "a"]
    )
    narrow = pipe.map(lambda batch: {"X": batch["X"][:, 3:6]}).statistics("X", by="day").loc[0]
    assert_statistics(narrow, values[::2, 3:6])
    assert list(narrow.index) == [0, 1, 2]
    with pytest.raises(ValueError, match="keep 'index' in step"):
        pipe.map(lambda batch: {**batch, "X": batch["X"][::2]}).statistics("X", by="day")
    with pytest.raises(ValueError, match="40 features, and earlier ones had 50"):
        pipe.map(lambda batch: {"X": batch["X"].T}).statistics("X")


def starts_even(batch):
    return bool(batch["index"][0] % 2 == 0)


def test_third_party_stages_choose_among_the_first_epochs_batches(data):
    def build():
        return cellpipes.open(data).shuffle(seed=0).batch(30).filter(starts_even)

    pipe, values = build(), dense(data.X)
    table = pipe.statistics("X", by="day")
    rows = np.concatenate([batch["index"] for batch in pipe])
    assert 0 < len(rows) < 240
    np.testing.assert_array_equal(rows, np.concatenate([batch["index"] for batch in build()]))
    assert_statistics(table.loc[1], values[rows[rows % 2 == 1]])
    assert table.loc[1].index.equals(data.var_names)


def test_of_joined_pipes_and_of_other_sources(data):
    cells, values = cellpipes.open(data), dense(data.X)
    joined = cells.subset("donor == 'c'").batch().concat(cells.subset("donor != 'c'").batch())
    pd.testing.assert_frame_equal(
        joined.statistics("X", by="donor"), cells.batch().statistics("X", by="donor")
    )
    mixed = cells.batch().concat(cellpipes.open(data).batch())
    assert_statistics(mixed.statistics("X"), np.vstack([values, values]))
    with pytest.raises(ValueError, match="mixes several sources"):
        mixed.statistics("X", by="donor")
    wrapped = cellpipes.Batches(IterableWrapper([{"X": values[:100]}, {"X": values[100:]}]))
    assert_statistics(wrapped.statistics("X"), values)
    indexed = cellpipes.indexed(values).assign(day=data.obs["day"].to_numpy()).batch(64)
    assert_statistics(indexed.map(lambda rows: {"X": rows}).statistics("X", by="day").loc[0], values[::2])


def test_no_cells(data):
    with pytest.warns(UserWarning, match="There are no cells"):
        pipe = cellpipes.open(data).subset([]).batch()
    assert_statistics(pipe.statistics("X"), np.empty((0, 400)))
    assert pipe.statistics("X", by="donor").empty


def test_stored_zeros_repeats_and_nan():
    entries = np.array([0, 2, 3, 1, -1, np.nan, 4], np.float32), [0, 1, 1, 2, 2, 3, 1], [0, 5, 7]
    pipe = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(entries, (2, 4)))).batch()
    with pytest.warns(UserWarning, match="NaN or infinite values in '3'"):
        table = pipe.statistics("X")
    np.testing.assert_array_equal(table, [[0] * 4, [4.5, 0.5, 2, 9], [0] * 4, [np.nan, np.nan, 1, np.nan]])


def test_a_large_mean_does_not_swamp_a_tiny_variance():
    values = 1e9 + np.random.default_rng(0).normal(0, 1e-3, (5000, 3))
    table = cellpipes.open(anndata.AnnData(values)).batch().statistics("X")
    np.testing.assert_allclose(table["var"], (values - 1e9).var(axis=0, ddof=1), rtol=1e-12)


def test_sums_hold_over_a_hundred_million_simulated_cells():
    # On the kernels alone, since a pipe takes several times as long over rows of one value.
    values, moments = 1e9 + np.random.default_rng(0).normal(0, 1e-3, 10_000), np.zeros((1, 1, 4))
    rows = sums.HostRows(np.arange(10_001), np.zeros(1, np.int32), values, True, 10_000, 1)
    order = np.arange(10_000)
    for _ in range(10_000):
        sums.add_moments(rows, order, 0 * order, 0, 0 * order[:1], order[:0], moments.reshape(-1))
    sums.finish_moments(moments[0], np.array([[10**8]]), np.ones((1, 1), bool), np.empty(1))
    offsets = values - 1e9
    np.testing.assert_allclose(moments[0, 0, sums.MEAN], 1e9 + offsets.mean(), rtol=1e-15)
    np.testing.assert_allclose(moments[0, 0, sums.VARIANCE], offsets.var() * 1e8 / (1e8 - 1), rtol=1e-10)


def test_a_stacked_file_that_lacks_the_modality_is_left_out(data):
    cells = cellpipes.open([{"atac": counts(50, seed=5)}, {"atac": data, "rna": data}])
    assert_statistics(cells.batch().statistics("rna"), dense(data.X))
    assert cells.qc("rna")["total_counts"].isna().tolist() == [True] * 50 + [False] * 240


def test_a_matrix_that_a_map_adds_warns_of_absent_cells(paired):
    def copy(batch):
        return {**batch, "copy": batch["rna"]}

    cells = cellpipes.open(paired)
    with pytest.warns(UserWarning, match="all cells count"):
        cells.batch().map(copy).statistics("copy")
    complete = cells.subset(np.all(list(cells.present.values()), axis=0)).batch()
    np.testing.assert_array_equal(complete.map(copy).statistics("copy"), complete.statistics("rna"))
