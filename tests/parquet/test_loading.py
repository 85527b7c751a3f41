"""Everything that is done with open cells, on parquet files."""

import json
from itertools import islice

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import cellpipes
import cellpipes.simulate
from cellpipes._cli import main
from tests.parquet.atlases import N_GENES, check_batches, counts, pq, read_all, write_tahoe

VALUES = counts(1200)


@pytest.fixture(scope="module", params=[16, 1000], ids=["small groups", "whole files"])
def folder(request, tmp_path_factory):
    return write_tahoe(tmp_path_factory.mktemp("tahoe"), VALUES, 14, request.param)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options", [{}, {"window": 256}, {"block": 16, "window": 300}, {"block": 1}], ids=str
)
def test_a_shuffle_gives_each_cell_once_and_resumes(folder, options):
    pipe = cellpipes.open(folder).shuffle(seed=0, **options).batch(32).densify()
    with pipe.loader() as loader:
        first, second = check_batches(loader, VALUES), check_batches(loader, VALUES)
    assert sorted(first) == sorted(second) == list(range(1200))
    assert first != second
    with pipe.loader() as loader:
        head = check_batches(islice(loader, 13), VALUES)
        state = json.loads(json.dumps(loader.state_dict()))
    # A list of the files is the same data.
    with cellpipes.open(f"{folder}/data/*").shuffle(seed=0, **options).batch(32).densify().loader() as loader:
        loader.load_state_dict(state)
        assert head + check_batches(loader, VALUES) == first


@pytest.mark.parametrize(
    ("folder", "start_method"),
    [(16, "fork"), pytest.param(1000, "spawn", marks=pytest.mark.slow)],
    indirect=["folder"],
)
def test_workers_give_the_same_batches(folder, start_method):
    pipe = cellpipes.open(folder).shuffle(seed=0, window=400).batch(32).densify()
    with pipe.loader(workers=2, start_method=start_method) as loader, pipe.loader() as alone:
        assert check_batches(loader, VALUES) == check_batches(alone, VALUES)


def test_a_checkpoint_is_refused_for_other_row_groups(folder, tmp_path):
    def loader_of(path):
        return cellpipes.open(path).shuffle(seed=0).batch(32).loader()

    with (
        loader_of(folder) as loader,
        loader_of(write_tahoe(tmp_path, VALUES, 14, 20)) as other,
        pytest.raises(ValueError, match="row groups"),
    ):
        other.load_state_dict(loader.state_dict())


def test_subsets_groups_and_draws(folder):
    cells = cellpipes.open(folder, obs="drug")
    rows = np.random.default_rng(0).permutation(1200)[:700]
    for by in (None, "drug"):
        batches = cells.subset(rows).shuffle(seed=0, window=400).batch(32, by=by).densify()
        assert sorted(check_batches(batches, VALUES)) == sorted(rows)
    assert len(check_batches(cells.sample(300, seed=0).batch(64).densify(), VALUES)) == 300
    assert check_batches(cells.batch_from([[1199, 3, 3]]).densify(), VALUES) == [1199, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("folder", [1000], indirect=True)
def test_rows_longer_than_guessed_are_packed_for_a_device(folder, packed_device):
    longest = [np.argsort((VALUES > 0).sum(axis=1))[-20:].tolist()]
    (batch,) = cellpipes.open(folder).batch_from(longest).to(packed_device).densify()
    np.testing.assert_array_equal(batch["X"].cpu(), VALUES[longest[0]])


def test_it_is_stacked_and_paired_with_an_h5ad(folder, tmp_path):
    obs = pd.DataFrame(index=[f"c{row}" for row in range(1200)])
    var = pd.DataFrame(index=[f"G{i}" for i in range(N_GENES)])
    ad.AnnData(sp.csr_matrix(VALUES), obs, var)[::-1, :0:-1].copy().write_h5ad(tmp_path / "a.h5ad")
    stacked = cellpipes.open([folder, tmp_path / "a.h5ad"], join="inner")
    expected = np.concatenate([VALUES, VALUES[::-1]])[:, 1:]
    assert len(set(check_batches(stacked.shuffle(seed=0, window=600).batch(64).densify(), expected))) == 2400
    np.testing.assert_array_equal(stacked.fetch([1199, 1200])["X"].to_dense(), expected[1199:1201])
    paired = cellpipes.open({"other": tmp_path / "a.h5ad", "X": folder})
    assert len(check_batches(paired.shuffle(seed=0).batch(64).densify(), VALUES[::-1])) == 1200


def test_it_is_cached_and_summed(folder, tmp_path):
    cells = cellpipes.open(folder)
    np.testing.assert_array_equal(cells.qc("X")["total_counts"], VALUES.sum(axis=1))
    np.testing.assert_allclose(cells.batch().statistics("X")["var"], VALUES.var(0, np.float64, ddof=1))
    for path in (None, tmp_path):
        np.testing.assert_array_equal(read_all(cells.subset(slice(5, None, 2)).cache(path)), VALUES[5::2])


def test_a_cache_folder_follows_the_table_of_genes(tmp_path):
    folder = write_tahoe(tmp_path / "atlas", VALUES[:50])
    cellpipes.open(folder).cache(tmp_path / "cache")
    genes = pq.read_table(path := folder / "metadata" / "gene_metadata.parquet")
    pq.write_table(genes.set_column(2, "token_id", genes["token_id"][::-1]), path)
    np.testing.assert_array_equal(
        read_all(cellpipes.open(folder).cache(tmp_path / "cache")), VALUES[:50, ::-1]
    )


def test_it_is_inspected_and_repacked(folder, tmp_path, capsys):
    assert main(["inspect", str(folder), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["cells"], report["obs"]["plate"]["classes"]) == ("parquet", 1200, 14)
    assert main(["repack", str(folder), str(tmp_path / "a.h5ad")]) == 0
    written = ad.read_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(written.X.toarray(), VALUES)
    assert (written.obs.loc["c1199", "plate"], written.var.loc["G1", "ensembl_id"]) == ("plate14", "EG1")


@pytest.mark.parametrize("server", ["web", pytest.param("s3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("pattern", ["", "/data/*.parquet"])
def test_a_remote_atlas_is_read(request, tmp_path, server, pattern):
    folder, served = write_tahoe(tmp_path / "atlas", VALUES[:200]), request.getfixturevalue(server)
    url = served.url(folder) if server == "web" else served.upload(folder)
    cells = cellpipes.open(url + pattern, obs="plate")
    assert len(check_batches(cells.shuffle(seed=0).batch(64).densify(), VALUES)) == 200
    assert cells.obs["plate"].iloc[-1] == "plate4"


def test_opening_a_remote_folder_takes_two_requests_a_file(tmp_path, web):
    cellpipes.open(web.url(write_tahoe(tmp_path / "atlas", VALUES[:200])))
    assert sum("train-00002" in path for path, _ in web.requests) <= 2


@pytest.mark.slow
def test_a_simulated_atlas_trains_alike_with_and_without_a_resume(tmp_path):
    folder = cellpipes.simulate.tahoe(
        tmp_path / "atlas", 1400, n_genes=200, n_cell_lines=4, row_group_rows=20
    )

    def train(checkpoint=None, steps=None):
        cells = cellpipes.open(folder, obs="cell_line_id")
        pipe = cells.shuffle(seed=0, window=640).batch(64).normalize("X", 100).log1p("X").densify()
        weights = torch.zeros(200, 4) if checkpoint is None else checkpoint["weights"]
        losses = []
        with pipe.loader() as loader:
            if checkpoint is not None:
                loader.load_state_dict(checkpoint["loader"])
            for batch in islice(loader, steps):
                loss = torch.nn.functional.cross_entropy(
                    batch["X"] @ weights.requires_grad_(), batch["cell_line_id"]
                )
                weights = (weights - 0.2 * torch.autograd.grad(loss, weights)[0]).detach()
                losses.append(loss.item())
            return {"weights": weights, "loader": loader.state_dict()}, losses

    whole, losses = train()
    halfway, before = train(steps=9)
    resumed, after = train(halfway)
    assert before + after == losses
    assert torch.equal(resumed["weights"], whole["weights"])
    assert losses[-1] < losses[0] / 2


def test_the_simulated_atlas_has_the_published_layout(tmp_path):
    options = {"n_cells": 700, "n_genes": 300, "genes_per_cell": 50}
    table = pq.read_table(cellpipes.simulate.tahoe(tmp_path / "a", **options) / "data")
    recut = cellpipes.simulate.tahoe(tmp_path / "b", **options, file_rows=600, row_group_rows=7)
    assert table.equals(pq.read_table(recut / "data"))
    frame = table.to_pandas()
    assert {(row.genes[0], row.expressions[0]) for row in frame.itertuples()} == {(1, -2)}
    assert 45 < frame["genes"].map(len).mean() < 58
    assert frame["plate"].tolist() == [f"plate{row // 50 + 1}" for row in range(700)]
    samples = pd.read_parquet(recut / "metadata" / "sample_metadata.parquet").set_index("sample")
    assert samples.loc[frame["sample"], "drug"].tolist() == frame["drug"].tolist()
    with pytest.raises(FileExistsError, match="not empty"):
        cellpipes.simulate.tahoe(recut)


def test_a_described_source_takes_storage_options(tmp_path, web):
    url = web.url(write_tahoe(tmp_path / "atlas", VALUES[:50]))
    names = {"features": "genes", "values": "expressions", "token": "token_id", "marker": 1}
    source = cellpipes.formats.Parquet(url, var=f"{url}/metadata/gene_metadata.parquet", **names)
    cells = cellpipes.open(source, storage_options={"headers": {"X-Lab": "ours"}})
    np.testing.assert_array_equal(read_all(cells), VALUES[:50])
    assert {headers["X-Lab"] for headers in web.headers} == {"ours"}


def test_a_folder_shows_its_progress(folder, monkeypatch, capsys):
    monkeypatch.setattr("cellpipes._io.many._QUIET_SECONDS", 0)
    cellpipes.open(folder)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    cellpipes.open(folder)
    assert "opening" in capsys.readouterr().err
