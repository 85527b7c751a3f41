import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse

import cellpipes
from tests.statistics.samples import assert_as_scanpy, counts, dense


def test_groups_are_prefixes_names_positions_or_masks(data):
    data.X = scipy.sparse.csr_matrix(dense(data.X).astype(np.float32) * (np.arange(240) != 7)[:, None])
    number = np.arange(400)
    table = cellpipes.open(data).qc(
        "X", mt="MT-", ribo=("RPS", "RPL"), named=["g10", "MT-1"], placed=[8, 9], masked=number % 3 == 0
    )
    masks = {"mt": number < 5, "ribo": np.isin(number, [5, 6]), "named": np.isin(number, [1, 10])}
    assert_as_scanpy(table, data, **masks, placed=np.isin(number, [8, 9]), masked=number % 3 == 0)
    assert table["n_genes_by_counts"].dtype == np.int64
    assert np.isnan(table["pct_counts_mt"].iloc[7])


def test_a_subset_keeps_its_order_and_repeats(data):
    rows = np.random.default_rng(0).integers(240, size=300)
    table = cellpipes.open(data).subset(rows).shuffle(seed=1).qc("X", mt="MT-")
    pd.testing.assert_frame_equal(table, cellpipes.open(data).qc("X", mt="MT-").iloc[rows])
    assert cellpipes.open(data).subset([]).qc("X", mt="MT-").shape == (0, 4)


def test_a_group_that_matches_nothing_is_refused_with_a_hint(data):
    with pytest.raises(KeyError, match="Case matters: it has 'MT-0'"):
        cellpipes.open(data).qc("X", mt="mt-")
    with pytest.raises(KeyError, match="prefixes go in a tuple"):
        cellpipes.open(data).qc("X", ribo=["RPS", "RPL"])
    with pytest.raises(KeyError, match="no matrix 'rna'"):
        cellpipes.open(data).qc("rna")
    original = data.copy()
    data.var["symbol"], data.var_names = data.var_names, [f"ENSG{i}" for i in range(400)]
    cells = cellpipes.open(data)
    with pytest.raises(KeyError, match="named like 'ENSG0'"):
        cells.qc("X", hb="HB")
    with pytest.raises(KeyError, match="var column 'symbol'") as raised:
        cells.qc("X", mt="MT-")
    advice = raised.value.args[0].partition("so pass ")[2].removesuffix(".")
    assert_as_scanpy(eval(f"cells.qc('X', {advice})"), original, mt=np.arange(400) < 5)


def test_a_cell_without_the_modality_has_nan_and_fails_a_filter(paired):
    cells = cellpipes.open(paired)
    table = cells.qc("rna", mt="MT-")
    assert table.iloc[:40].isna().all(axis=None)
    assert_as_scanpy(table.iloc[40:], paired["rna"], mt=np.arange(400) < 5)
    assert list(cells.subset(table["pct_counts_mt"] < 100).obs.index) == list(paired["rna"].obs_names)


def test_a_file_without_a_groups_features_has_nan_for_it(parts):
    with pytest.warns(UserWarning, match="120 of the 270 cells come from files that have no feature") as seen:
        table = cellpipes.open(parts, join="outer").qc("X", mt="MT-", ribo="RP")
    assert seen[0].filename == __file__
    assert table.iloc[150:][["total_counts_ribo", "pct_counts_ribo"]].isna().all(axis=None)
    assert_as_scanpy(table.iloc[150:, :4], parts[1], mt=parts[1].var_names.str.startswith("MT-"))
    assert_as_scanpy(table.iloc[:150], parts[0], mt=np.arange(350) < 5, ribo=np.isin(range(350), [5, 6]))


def test_stored_zeros_repeats_and_nan():
    entries = np.array([0, 2, 3, 1, -1, np.nan, 4], np.float32), [0, 1, 1, 2, 2, 0, 1], [0, 5, 7]
    cells = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(entries, (2, 3))))
    np.testing.assert_array_equal(cells.qc("X", second=[1]), [[1, 5, 5, 100], [2, np.nan, 4, np.nan]])


def test_from_raw_counts_to_batches_with_repeated_barcodes(tmp_path):
    parts = [counts(100, seed=seed) for seed in (1, 2)]
    for number, part in enumerate(parts):
        part.write_h5ad(tmp_path / f"{number}.h5ad")
    cells = cellpipes.open(sorted(tmp_path.glob("*.h5ad")), obs=["donor"], join="inner")
    qc = cells.qc("X", mt="MT-")
    limit = qc["pct_counts_mt"].median()
    cells = cells.assign(total=qc["total_counts"]).subset(qc["pct_counts_mt"] < limit)
    cells = cells.select("X", cells.highly_variable("X", 50)).cache()
    (batch,) = cells.shuffle(seed=0).batch(256).normalize("X", totals="total").log1p("X").densify()
    order = batch["index"].argsort()

    whole = anndata.concat(parts, index_unique="-")
    totals = dense(whole.X).sum(axis=1)
    is_kept = 100 * dense(whole.X)[:, :5].sum(axis=1) / totals < limit
    whole = whole[is_kept].copy()
    scanpy.pp.highly_variable_genes(whole, n_top_genes=50, flavor="seurat_v3", subset=True)
    np.testing.assert_array_equal(batch["index"][order], np.flatnonzero(is_kept))
    np.testing.assert_allclose(
        batch["X"][order], np.log1p(1e4 * dense(whole.X) / totals[is_kept, None]), 1e-5
    )
