"""TileDB-SOMA experiments and queries."""

import copy
import shutil
import tarfile
import time
from functools import cache

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch

import cellpipes
from cellpipes._cli import main
from cellpipes._formats.soma import store
from tests.formats import sources
from tests.formats.sources import assert_epoch, dense, state_after

soma = pytest.importorskip("tiledbsoma")

import tiledbsoma.io  # noqa: E402

from tests.formats import experiments  # noqa: E402
from tests.formats.experiments import DATA, MEASURED, OBS, VAR, write_census, write_experiment  # noqa: E402

COUNTS = dense(DATA.X)


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    return write_census(tmp_path_factory.mktemp("soma") / "census")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("soma") / "plain")


@pytest.fixture(scope="module")
def pbmc(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("soma")
    with tarfile.open(shared_data / "soma_pbmc_small.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return str(folder / "soma_pbmc_small")


def open_query(uri, cells=None, genes=None, **options):
    """Open a query, whose experiment is then closed."""
    with soma.open(uri) as experiment:
        queries = {"obs_query": soma.AxisQuery(**cells or {}), "var_query": soma.AxisQuery(**genes or {})}
        return cellpipes.open(experiment.axis_query("RNA", **queries), **options)


def test_layers_obsm_and_labels(census):
    matrices = {"x": "RNA", "a": "RNA/X/normalized", "b": "layers/normalized", "z": "RNA/obsm/X_scvi"}
    cells = cellpipes.open(census, matrices=matrices, obs=["cell_type", "age"])
    batch = cells.fetch(rows := [299, 0, 17, 17, 16])
    for key, expected in {"x": COUNTS, "a": COUNTS / 2, "b": COUNTS / 2}.items():
        np.testing.assert_array_equal(batch[key].to_dense(), expected[rows])
    np.testing.assert_array_equal(batch["z"], COUNTS[rows, :3])
    np.testing.assert_array_equal(batch["cell_type"], OBS["cell_type"].cat.codes[rows])
    np.testing.assert_array_equal(batch["age"], [298, np.nan, 16, 16, 15])
    assert list(cells.var["x"].index) == list(VAR["feature_id"])
    assert list(cells.obs.index) == [str(i) for i in range(300)]
    pd.testing.assert_frame_equal(cells.obs[list(OBS)].reset_index(drop=True), OBS, check_dtype=False)


def test_obsp_gives_neighbours_within_a_query(tmp_path):
    ids = np.arange(300) * 2
    uri = write_experiment(tmp_path / "graph", cells=ids)
    following = np.roll(np.eye(300, dtype=np.float32), 1, axis=1)
    with soma.open(uri, "w") as experiment:
        experiments.add_matrix(experiment.ms["RNA"].add_new_collection("obsp"), "next", following, ids, ids)
    cells = open_query(uri, {"coords": [ids[100:200]]}).cache()
    (batch,) = cells.batch(100).neighbors("RNA/obsp/next", 1).densify()
    np.testing.assert_array_equal(batch["neighbor_RNA"].reshape(100, 40)[:99], COUNTS[101:200])
    assert batch["neighbor_mask"].ravel().tolist() == [True] * 99 + [False]


def test_a_query_of_cells_and_genes(census):
    obs, var = (
        "is_primary_data == True and dataset_id != 'a'",
        "feature_length > 450 and feature_length != 900",
    )
    cells = open_query(census, {"value_filter": obs}, {"value_filter": var}, obs="donor_id")
    rows, columns = OBS.query(obs).index, VAR.query(var).index
    assert_epoch(cells.shuffle(seed=0).batch(32), "RNA", COUNTS[rows][:, columns])
    assert list(cells.obs["soma_joinid"]) == list(rows)
    assert list(cells.obs["donor_id"]) == list(OBS["donor_id"][rows])
    np.testing.assert_array_equal(
        cells.measured["RNA"][cells.measured_row["RNA"]], MEASURED[rows][:, columns]
    )


def test_queries_of_few_cells_and_of_none(census):
    few = open_query(census, {"coords": ([280, 3, 150],)}, {"coords": (slice(5, 9),)}, obs="age")
    assert_epoch(few.batch(2), "RNA", COUNTS[[3, 150, 280], 5:10])
    assert list(few.obs["age"]) == [2, 149, 279]
    none = open_query(census, {"value_filter": "donor_id == 'nobody'"}, obs="cell_type")
    assert (len(none), len(none.obs)) == (0, 0)


@pytest.mark.parametrize(("step", "index"), [(3, ("soma_joinid",)), (1 << 33, ("donor_id", "soma_joinid"))])
def test_ids_with_gaps_and_in_another_order(tmp_path, step, index):
    ids, genes = np.arange(300)[::-1] * step + 7, np.arange(40) * step + 1
    cells = cellpipes.open(write_experiment(tmp_path / "a", ids, genes, index))
    assert_epoch(cells.shuffle(seed=0).batch(64), "RNA", COUNTS[::-1])
    assert list(cells.obs.index) == [str(i) for i in ids[::-1]]
    assert list(cells.subset([200, 5]).obs["cell_type"]) == list(OBS["cell_type"][[99, 294]])


def test_measurements_are_modalities_and_x_is_never_a_guess(tmp_path):
    layers = {"a": COUNTS, "b": COUNTS * 2}
    uri = write_experiment(tmp_path / "a", RNA=layers, ADT={"only": COUNTS.astype(np.int32) * 3})
    with pytest.raises(KeyError, match=r"RNA has no X\. Choose with matrices= from: 'layers/a', 'layers/b'"):
        cellpipes.open(uri)
    (batch,) = cellpipes.open(uri, matrices={"rna": "RNA/X/b", "adt": "ADT"}).batch(300).densify()
    np.testing.assert_array_equal(batch["rna"], COUNTS * 2)
    np.testing.assert_array_equal(batch["adt"], COUNTS * 3)


@pytest.mark.parametrize(("kind", "index_name"), [(soma.SparseNDArray, None), (soma.DenseNDArray, "barcode")])
def test_what_tiledbsoma_wrote_from_an_anndata(tmp_path, kind, index_name):
    names = pd.Index([f"c{i}" for i in range(300)], name=index_name)
    data = ad.AnnData(COUNTS / 2, OBS.set_axis(names), DATA.var, layers={"counts": COUNTS})
    uri = tiledbsoma.io.from_anndata(str(tmp_path / "a"), data, "RNA", X_kind=kind)
    cells = cellpipes.open(uri)
    assert_epoch(cells.shuffle(seed=0).batch(64), "RNA", data.X)
    assert (list(cells.obs.index), list(cells.var["RNA"].index)) == (list(names), list(data.var_names))
    some = open_query(uri, {"coords": ([5, 9, 250],)}, {"coords": ([2, 30],)}, matrices={"X": "X/counts"})
    assert_epoch(some.batch(2), "X", COUNTS[[5, 9, 250]][:, [2, 30]])


@pytest.mark.parametrize("kind", [soma.SparseNDArray, soma.DenseNDArray])
def test_reads_that_are_larger_than_tiledbs_buffers(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(store, "_BUFFERS", {"soma.init_buffer_bytes": "2000"})
    monkeypatch.setattr(store, "_process", cache(store._Process))
    data = ad.AnnData(COUNTS, OBS.set_axis([f"cell {i}" for i in range(300)]), DATA.var)
    cells = cellpipes.open(tiledbsoma.io.from_anndata(str(tmp_path / "a"), data, "RNA", X_kind=kind))
    assert_epoch(cells.batch(300), "RNA", COUNTS)
    pd.testing.assert_frame_equal(
        cells.obs[list(OBS)], data.obs, check_dtype=False, check_index_type=False, check_categorical=False
    )


def test_cells_and_genes_that_were_deleted(plain, tmp_path):
    uri = str(shutil.copytree(plain, tmp_path / "a"))
    with soma.open(uri, "d") as experiment:
        experiment.obs_axis_delete(coords=([5, 6, 200],))
        experiment.var_axis_delete("RNA", coords=([3],))
    cells = cellpipes.open(uri, obs="age")
    assert_epoch(cells.batch(300), "RNA", np.delete(np.delete(COUNTS, [5, 6, 200], 0), 3, 1))
    assert list(cells.obs["age"][4:6]) == [3, 6]


def test_statistics_leave_out_the_genes_that_a_dataset_lacks(census):
    known = np.where(MEASURED, COUNTS, np.nan)
    table = cellpipes.open(census).batch(64).statistics("RNA")
    np.testing.assert_allclose(table["mean"], np.nanmean(known, 0), rtol=1e-6)
    np.testing.assert_allclose(table["var"], np.nanvar(known, 0, ddof=1), rtol=1e-5)


def test_an_experiment_copied_out_of_its_census_is_refused_until_it_is_mended(census, tmp_path):
    uri = str(shutil.copytree(census, tmp_path / "a" / "b" / "c"))
    with pytest.raises(ValueError, match=r"datasets, which names its rows, is missing.*To accept"):
        cellpipes.open(uri).batch().statistics("RNA")
    shutil.copytree(f"{census}/../../census_info", tmp_path / "a" / "census_info")
    cells = cellpipes.open(uri)
    np.testing.assert_array_equal(cells.measured["RNA"][cells.measured_row["RNA"]], MEASURED)


def test_deleting_the_presence_matrix_accepts_its_zeros(census, tmp_path):
    uri = str(shutil.copytree(census, tmp_path / "a" / "b" / "c"))
    with soma.open(uri, "d") as experiment:
        del experiment.ms["RNA"]["feature_dataset_presence_matrix"]
    time.sleep(0.002)  # TileDB counts in milliseconds.
    means = cellpipes.open(uri).batch().statistics("RNA")["mean"]
    np.testing.assert_allclose(means, COUNTS.mean(0), rtol=1e-5)


def test_datasets_that_measured_the_same_genes_need_no_matching(tmp_path):
    uri, genes = write_experiment(tmp_path / "a"), np.arange(40)
    presence = np.outer([1, 0, 1], genes < 30).astype(np.uint8)
    with soma.open(uri, "w") as experiment:
        experiments.add_matrix(
            experiment.ms["RNA"], "feature_dataset_presence_matrix", presence, np.arange(3), genes
        )
    cells = cellpipes.open(uri)
    np.testing.assert_array_equal(cells.measured["RNA"][cells.measured_row["RNA"]], [genes < 30] * 300)


@pytest.mark.parametrize("names", ["ab", "abca"])
def test_a_list_of_datasets_from_another_release_is_refused(census, tmp_path, names):
    uri = shutil.copytree(census, tmp_path / "census_data" / "homo_sapiens")
    with soma.Collection.create(str(tmp_path / "census_info")) as info:
        experiments.add_table(info, "datasets", pd.DataFrame({"dataset_id": list(names)}), range(len(names)))
    with pytest.raises(ValueError, match=r"cannot be matched.*from one release"):
        cellpipes.open(uri).batch().statistics("RNA")


def test_shuffle_and_resume(census):
    sources.check_shuffle_and_resume(census, "RNA", DATA)


def test_stack(census, tmp_path):
    sources.check_stack_with_h5ad(census, "RNA", DATA, tmp_path)


def test_stacked_queries_keep_their_datasets_genes(census):
    with soma.open(census) as experiment:
        filters = [soma.AxisQuery(value_filter=f"dataset_id == '{name}'") for name in "bc"]
        cells = cellpipes.open([experiment.axis_query("RNA", obs_query=each) for each in filters])
    rows = np.r_[210:300, :90]
    assert_epoch(cells.shuffle(seed=0).batch(64), "RNA", COUNTS[rows])
    np.testing.assert_array_equal(cells.measured["RNA"][cells.measured_row["RNA"]], MEASURED[rows])


def test_a_long_obs_is_the_same_read_in_slices(plain, monkeypatch):
    whole = cellpipes.open(plain).obs
    monkeypatch.setattr("cellpipes._formats.tables.SLICE_ROWS", 8)
    monkeypatch.setattr("cellpipes._formats.soma.arrays.SomaTable.chunk_rows", lambda self: 100)
    cells = cellpipes.open(plain)
    pd.testing.assert_frame_equal(cells.obs, whole)
    rows = [290, 0, 101]
    assert cells.subset(rows).obs.astype(str).equals(whole.iloc[rows].astype(str))


def test_a_column_has_one_type_whichever_cells_are_read(tmp_path, monkeypatch):
    obs = pd.DataFrame(
        {
            "age": pd.array([*range(299), None], "Int32"),
            "is_ill": pd.array([*[True] * 299, None], "boolean"),
            "depth": np.arange(300),
            "is_kept": True,
        },
        index=DATA.obs_names,
    )
    uri = tiledbsoma.io.from_anndata(str(tmp_path / "a"), ad.AnnData(DATA.X, obs), "RNA")
    monkeypatch.setattr("cellpipes._formats.tables.SLICE_ROWS", 8)
    monkeypatch.setattr("cellpipes._formats.soma.arrays.SomaTable.chunk_rows", lambda self: 100)
    for rows in ([3, 150], [299]):
        found = cellpipes.open(uri).subset(rows).obs[list(obs)]
        pd.testing.assert_frame_equal(found, obs.iloc[rows], check_index_type=False)


@pytest.mark.parametrize("labels", [[], ["T"], [0.5, np.nan, 1.5]], ids=str)
def test_codes_with_no_category_are_refused_by_name(plain, monkeypatch, labels):
    """Whether tiledbsoma loses the categories as it writes depends on the clock, so its reads are changed."""
    pa, read = experiments.pa, soma.DataFrame.read

    def damaged(frame, *arguments, **options):
        for table in read(frame, *arguments, **options):
            if "cell_type" in table.column_names:
                codes = table["cell_type"].combine_chunks().indices
                column = pa.DictionaryArray.from_arrays(codes, labels or pa.array([], "string"), safe=False)
                table = table.drop_columns("cell_type").append_column("cell_type", column)
            yield table

    monkeypatch.setattr(soma.DataFrame, "read", damaged)
    with pytest.raises(ValueError, match=r"column 'cell_type' of .*/obs has codes with no category"):
        cellpipes.open(plain, obs="cell_type").fetch([0])
    assert cellpipes.open(plain, obs="donor_id").fetch([0])["donor_id"].shape == (1,)


def test_cache_and_statistics(plain, tmp_path):
    sources.check_cache(plain, "RNA", DATA, tmp_path)
    sources.check_statistics(plain, "RNA", DATA)


def test_inspect(census, capsys):
    report = sources.inspected(census, capsys)
    assert (report["format"], report["cells"], report["obs"]["RNA:cell_type"]["classes"]) == ("soma", 300, 3)
    assert list(report["matrices"]) == ["RNA/X", "RNA/layers/normalized", "RNA/layers/raw", "RNA/obsm/X_scvi"]


def test_repack(census, tmp_path, capsys):
    assert main(["repack", census, str(tmp_path / "a.h5mu")]) == 1
    assert "pass --join outer" in capsys.readouterr().err
    assert not (tmp_path / "a.h5mu").exists()
    assert main(["repack", census, str(tmp_path / "a.h5mu"), "--join", "outer"]) == 0
    assert "are zeros, like measured ones" in "".join(capsys.readouterr())
    cells = cellpipes.open(tmp_path / "a.h5mu", matrices={"X": "RNA/X/raw"})
    assert_epoch(cells.batch(300), "X", COUNTS)
    assert list(cells.obs["cell_type"]) == list(OBS["cell_type"])


def test_a_checkpoint_and_a_cache_notice_another_query(plain, tmp_path):
    def pipe(first, gene):
        cells = open_query(plain, {"coords": (slice(first, first + 99),)}, {"coords": ([gene, 30],)})
        return cells.cache(tmp_path).batch(10)

    state = state_after(pipe(0, 1), 2)
    pipe(0, 1).loader().load_state_dict(state)
    for first, gene, part in [(100, 1, "barcodes"), (0, 2, "matrix RNA")]:
        assert_epoch(pipe(first, gene), "RNA", COUNTS[first : first + 100, [gene, 30]])
        with pytest.raises(ValueError, match=part):
            pipe(first, gene).loader().load_state_dict(state)


def test_a_later_write_is_seen_only_by_a_later_open(plain, tmp_path):
    uri, folder = shutil.copytree(plain, tmp_path / "copy"), tmp_path / "cache"
    state, before = state_after(cellpipes.open(plain).batch(10), 2), cellpipes.open(uri)
    before.cache(folder).batch(10).loader().load_state_dict(state)  # A copy is the same data.
    added = np.zeros_like(COUNTS)
    added[7, COUNTS[7].argmin()] = 5
    with soma.open(str(uri)) as earlier:
        time.sleep(0.002)  # TileDB counts in milliseconds.
        with soma.open(f"{uri}/ms/RNA/X/raw", "w") as stored:
            stored.write(experiments.coordinates(added, np.arange(300), np.arange(40)))
        for cells in (before, cellpipes.open(earlier)):
            assert_epoch(cells.batch(300), "RNA", COUNTS)
    assert_epoch(cellpipes.open(uri).cache(folder).batch(300), "RNA", COUNTS + added)
    with pytest.raises(ValueError, match="revision"):
        cellpipes.open(uri).batch(10).loader().load_state_dict(state)


def test_a_replaced_experiment_is_not_read_as_zeros(plain, tmp_path):
    cells = cellpipes.open(shutil.copytree(plain, tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    write_experiment(tmp_path / "a")
    for workers in (0, 1):
        with pytest.raises(OSError, match="has changed since it was opened"):
            list(cells.batch(300).loader(workers))


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers(census, start_method):
    cells = open_query(census, {"coords": (slice(100, 299),)}, obs="cell_type")
    cells.fetch([0])  # This process has a context, and the arrays open.
    options = {"workers": 2 if start_method == "fork" else 1, "start_method": start_method}
    assert_epoch(cells.shuffle(seed=0, block=4, window=64).batch(32), "RNA", COUNTS[100:], **options)


def test_what_is_not_an_experiment(census):
    root = census.removesuffix("/census_data/homo_sapiens")
    with soma.open(root) as opened:
        for source in (root, opened):
            with pytest.raises(ValueError, match=f"not an experiment. Open one of those in it: {census}"):
                cellpipes.open(source)
    with pytest.raises(ValueError, match="SOMAMeasurement, not an experiment"):
        cellpipes.open(f"{census}/ms/RNA")


def test_an_experiment_written_by_r(pbmc):
    with soma.open(pbmc) as experiment:
        data = tiledbsoma.io.to_anndata(experiment, "RNA", extra_X_layer_names=["counts"], uns_keys=[])
    cells = cellpipes.open(pbmc, matrices=["RNA", "X/counts", "obsm/X_pca"])
    batch = cells.fetch(range(80))
    np.testing.assert_array_equal(batch["RNA"].to_dense(), np.float32(dense(data.X)))
    np.testing.assert_array_equal(batch["X/counts"].to_dense(), dense(data.layers["counts"]))
    np.testing.assert_array_equal(np.float32(batch["obsm/X_pca"]), np.float32(data.obsm["X_pca"]))
    pd.testing.assert_frame_equal(
        cells.obs[list(data.obs)], data.obs, check_dtype=False, check_index_type=False
    )
    assert list(cells.var["RNA"].index) == list(data.var_names)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "label"), [("census", "dataset_id"), ("pbmc", "RNA_snn_res.1")])
@pytest.mark.filterwarnings("ignore:.* already logged")  # The public experiment's values are.
def test_training_that_resumes_in_mid_epoch_ends_with_the_same_weights(request, source, label):
    uri = request.getfixturevalue(source)

    def train(checkpoint=None, steps=None):
        """Train to the end of the third epoch, or for `steps`."""
        cells = cellpipes.open(uri, obs={"y": label})
        model = torch.nn.Linear(len(cells.var["RNA"]), len(cells.categories["y"]), bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5), []
        parts = model, optimizer, cells.shuffle(seed=0).batch(16).log1p("RNA").densify().loader()
        with parts[2] as loader:
            for part, state in zip(parts, checkpoint or (), strict=False):
                part.load_state_dict(state)
            for batch in (batch for _ in range(loader.epoch, 3) for batch in loader):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(batch["RNA"]), batch["y"])
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                if len(losses) == steps:
                    break
            return copy.deepcopy([part.state_dict() for part in parts]), losses

    whole, losses = train()
    checkpoint, first = train(steps=len(losses) // 2)
    resumed, rest = train(checkpoint)
    assert first + rest == losses
    assert torch.equal(resumed[0]["weight"], whole[0]["weight"])
    assert np.mean(losses[-4:]) < 0.7 * losses[0]
