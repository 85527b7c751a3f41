"""The same figures from every kind of source, and scanpy's figures from files that others wrote."""

import io
import sys

import anndata
import mudata
import numpy as np
import pytest
import scanpy
import scipy.stats
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes._feeds import derive
from cellpipes._statistics import passes
from cellpipes._statistics.variable import FLAVORS
from tests.catalog.samples import quietly
from tests.formats.servers import web_server
from tests.statistics.samples import assert_as_scanpy, assert_statistics, by_scanpy, chosen, dense, with_gaps


def assert_all_calls(cells, data, key="X", n=40):
    assert_as_scanpy(cells.qc(key, some=[0, 3]), data, some=np.isin(range(data.n_vars), [0, 3]))
    assert_statistics(cells.batch().statistics(key), dense(data.X), rtol=1e-10)
    assert cells.highly_variable(key, n).equals(chosen(by_scanpy(data, n, "seurat_v3")))


@pytest.mark.parametrize("form", ["csr", "dense", "csc", "integers", "gzip", "backed"])
def test_h5ad(data, form, tmp_path):
    forms = {"dense": data.X.toarray(), "csc": data.X.tocsc(), "integers": data.X.astype(np.int32)}
    data.X, path = forms.get(form, data.X), tmp_path / "data.h5ad"
    data.write_h5ad(path, compression="gzip" if form == "gzip" else None)
    backed = anndata.read_h5ad(path, backed="r")
    assert_all_calls(cellpipes.open(backed if form == "backed" else path), data)
    backed.file.close()


def test_zarr(data, tmp_path):
    quietly(data.write_zarr, tmp_path / "data.zarr")
    assert_all_calls(cellpipes.open(tmp_path / "data.zarr"), data)


def test_remote(data, tmp_path):
    data.write_h5ad(tmp_path / "data.h5ad")
    with web_server(tmp_path) as server:
        assert_all_calls(cellpipes.open(server.url(tmp_path / "data.h5ad")), data)


@pytest.mark.parametrize(
    "place", ["memory", "folder", "device", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_caches_of_a_subset_and_a_selection(data, place, tmp_path, monkeypatch):
    if place == "device":  # The CPU stands in for a GPU.
        monkeypatch.setattr(derive, "_as_device", torch.device)
    options = {"folder": {"path": tmp_path}, "device": {"device": "cpu"}, "cuda": {"device": "cuda"}}
    rows = np.arange(230, 10, -1)
    cells = cellpipes.open(data).subset(rows).select("X", range(5, 390)).cache(**options.get(place, {}))
    data = data[rows, 5:390].copy()
    assert_all_calls(cells, data)
    assert cells.highly_variable("X", 40, flavor="seurat").equals(chosen(by_scanpy(data, 40, "seurat")))
    assert_statistics(cells.batch().log1p("X").densify().statistics("X"), np.log1p(dense(data.X)), 1e-5)


@pytest.mark.cuda
def test_after_a_map_on_the_gpu(data):
    pipe = cellpipes.open(data).batch(64).to("cuda").map(dict)
    assert_statistics(pipe.statistics("X", by="day").loc[0], dense(data.X)[::2])
    assert_statistics(pipe.densify().statistics("X"), dense(data.X))


def test_a_rank_gets_the_whole_result_under_any_default_device(data, monkeypatch):
    answers = {"is_initialized": True, "get_rank": 1, "get_world_size": 2}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, answer=answer: answer)
    cells = cellpipes.open(data)
    pipe = cells.shuffle(seed=0).batch(32)
    with torch.device("meta"):
        tables = pipe.statistics("X"), pipe.filter(bool).statistics("X"), cells.qc("X")
    assert_statistics(tables[0], dense(data.X))
    assert_statistics(tables[1], dense(data.X))
    assert_as_scanpy(tables[2], data)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "delay", "shows"),
    [(Terminal, 0, True), (Notebook, 0, True), (io.StringIO, 0, False), (Terminal, 1e6, False)],
)
def test_only_a_person_who_waits_sees_a_bar(data, monkeypatch, stream, delay, shows):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(passes, "_QUIET_SECONDS", delay)
    cellpipes.open(data).qc("X")
    assert ("qc X" in sys.stderr.getvalue()) == shows


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("multiome_bmmc_rna_csc.h5ad", "X"),
        ("multiome_bmmc_atac_csc.h5ad", "X"),
        ("citeseq_pbmc10k_dense_lzf_protein_in_obsm.h5ad", "X"),
        ("pbmc68k_legacy_compound_obs_raw.h5ad", "X"),
        ("tenx_v3_descending_indices.h5", "rna"),
        ("tenx_v3_mtx", "rna"),
    ],
)
def test_public_files(shared_data, name, key):
    path = shared_data / name
    reader = {".h5ad": anndata.read_h5ad, ".h5": scanpy.read_10x_h5, "": scanpy.read_10x_mtx}[path.suffix]
    data, cells = quietly(reader, path), cellpipes.open(path)
    prefix = data.var_names[0][:2]
    assert_as_scanpy(cells.qc(key, some=prefix), data, some=data.var_names.str.startswith(prefix))
    assert_statistics(cells.batch().statistics(key), dense(data.X), rtol=1e-9)


@pytest.mark.parametrize("flavor", FLAVORS)
def test_variable_genes_of_a_public_file(shared_data, flavor):
    path = shared_data / "multiome_bmmc_rna_csc.h5ad"
    data, cells = quietly(anndata.read_h5ad, path), cellpipes.open(path, matrices={"X": "layers/counts"})
    data.X = data.layers["counts"]
    data.obs["half"] = np.where(np.arange(data.n_obs) < 250, "first", "second")
    cells = cells.assign(half=data.obs["half"])
    for batch in (None, "half"):
        found = cells.highly_variable("X", 100, flavor=flavor, batch=batch)
        assert found.equals(chosen(by_scanpy(data, 100, flavor, batch)))


def test_public_files_in_an_outer_join(shared_data):
    paths = [shared_data / "multiome_bmmc_rna_csc.h5ad", shared_data / "pbmc68k_legacy_compound_obs_raw.h5ad"]
    cells, parts = cellpipes.open(paths, join="outer"), [quietly(anndata.read_h5ad, path) for path in paths]
    assert_statistics(cells.batch().statistics("X"), with_gaps(parts, cells.var["X"].index), rtol=1e-9)
    assert_as_scanpy(cells.qc("X").iloc[parts[0].n_obs :], parts[1])


def test_a_public_file_whose_cells_lack_modalities(shared_data):
    path = shared_data / "mudata041_axis1_different_cells.h5mu"
    cells = cellpipes.open(path)
    for key, data in quietly(mudata.read_h5mu, path).mod.items():
        table = cells.qc(key).dropna()
        assert len(table) < len(cells)
        assert_as_scanpy(table, data[table.index])
        assert_statistics(cells.batch().statistics(key), dense(data.X), rtol=1e-9)


def test_named_arguments_are_refused_where_features_have_no_names(data):
    table = cellpipes.open(data).batch().statistics("X")
    values = dense(data.X)
    pipe = cellpipes.Batches(IterableWrapper([{"X": torch.tensor(values, dtype=torch.float32)}]))
    for add in (
        lambda: pipe.scale("X", table),
        lambda: pipe.scale("X", table.reset_index()),
        lambda: pipe.scale("X", table.reset_index(drop=True).sort_values("mean")),
        lambda: pipe.tfidf("X", table),
        lambda: pipe.clr("X", table),
        lambda: pipe.select("X", table["mean"] > 1),
        lambda: pipe.tokenize("X", 8, scale=table["mean"]),
        lambda: pipe.tokenize("X", 8, scale=table["mean"].to_dict()),
    ):
        with pytest.raises(ValueError, match="goes by name, but the features of 'X' have no known names"):
            add()
    [batch] = pipe.scale("X", table.reset_index(drop=True))
    np.testing.assert_allclose(batch["X"], scipy.stats.zscore(values, ddof=1), atol=1e-4)


def test_pipes_in_different_orders_are_refused_until_they_select_alike(data):
    one, turned = cellpipes.open(data).batch(), cellpipes.open(data[:, ::-1].copy()).batch()
    for key in ("X", "logged"):
        with pytest.raises(ValueError, match="differ in the features"):
            one.concat(turned.map(dict)).log1p("X", out="logged").statistics(key)
    table = one.concat(turned.select("X", data.var_names)).statistics("X")
    assert table.index.equals(data.var_names)
    assert_statistics(table, np.tile(dense(data.X), (2, 1)))
