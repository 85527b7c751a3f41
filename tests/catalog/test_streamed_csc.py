"""Long lists of CSC files, each of which is converted only when its rows are read."""

import hashlib
import json
import shutil
import warnings
from itertools import islice

import anndata
import h5py
import mudata
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import cellpipes
from cellpipes._cli import main
from cellpipes._matrix import convert
from tests.catalog.long_lists import GENES, LONG, dense, read_all, replace, sample, write
from tests.formats.files import spare_descriptors
from tests.formats.servers import web_server
from tests.stages import conftest

packed_device = conftest.packed_device
SAMPLES = [sample(i, n_cells, layout="csc") for i, n_cells in enumerate([40, 75, 20, 110])]
VALUES = np.vstack([dense(data) for data in SAMPLES] * 10)
# From the release, which converted every file at once: `open(paths).shuffle(seed=3).batch(8)`, after 5 steps.
RELEASED_STATE = """{"format_version": 1, "plan_version": 1, "epoch": 0, "legs": [[1, 5]], "finished": false,
"settings": {"seed": 3, "block": 2, "window": 2048}, "identity": {"barcodes": "2450 cells, 47eb6d226dd5833e",
"matrix X": "X, 40 features, 9328a1fcd11840ad", "cells": 2450, "rows": "all", "order": "shuffle", "draws": 0,
"weights": null, "size": 8, "drop_last": false, "min_size": 1, "by": null, "transforms": ""}}"""
RELEASED_REST = "b6a29d89a2797126"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csc")
    ways = [None, "gzip", "lzf", "gzip"]
    return [write(data, folder / f"{i}.h5ad", compression=ways[i]) for i, data in enumerate(SAMPLES)] * 10


@pytest.fixture
def conversions(monkeypatch):
    """Return a list that gains the number of rows that each conversion keeps."""
    kept, real = [], convert.sort_entries

    def sort(entries, wanted=slice(None), *arguments):
        kept.append(len(np.arange(entries.shape[0])[wanted]))
        return real(entries, wanted, *arguments)

    monkeypatch.setattr(convert, "sort_entries", sort)
    return kept


@pytest.fixture
def past_the_limit(monkeypatch):
    """Make the list too large to be kept in memory."""
    monkeypatch.setattr("cellpipes._runtime.kept.LARGEST", 50_000)


def checked(batches, values=VALUES, key="X"):
    """Return each batch's index, after comparing its rows."""
    indices = []
    for batch in batches:
        np.testing.assert_array_equal(batch[key].to_dense(), values[batch["index"]])
        indices.append(batch["index"].tolist())
    return indices


def epoch(pipe, **options):
    with pipe.loader(**options) as loader:
        return checked(loader)


def test_files_are_converted_when_read_and_not_kept(paths, conversions, past_the_limit):
    cells = cellpipes.open(paths)
    pipe = cells.shuffle(seed=0).batch(64)
    assert not conversions
    for epochs in (1, 2):
        assert sorted(np.concatenate(epoch(pipe))) == list(range(len(VALUES)))
        # The loader may have begun the next epoch.
        assert len(conversions) >= epochs * len(paths)
    conversions.clear()
    epoch(cells.subset(slice(50)).batch(64))
    assert set(conversions) == {40, 10}


def test_a_few_csc_files_among_others_are_converted_at_once(paths, tmp_path, conversions):
    other = write(sample(9), tmp_path / "csr.h5ad")
    expected = np.vstack([dense(SAMPLES[0]), *[dense(sample(9))] * LONG])
    cells = cellpipes.open([paths[0]] + [other] * LONG)
    assert conversions == [40]
    np.testing.assert_array_equal(read_all(cells), expected)
    assert conversions == [40]
    assert "held in memory: " in repr(cells.batch(8))


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_resume_on_workers(paths, past_the_limit, start_method):
    pipe = cellpipes.open(paths).shuffle(seed=0, window=600).batch(32)
    whole = epoch(pipe)
    with pipe.loader() as loader:
        head, state = checked(islice(loader, 23)), json.loads(json.dumps(loader.state_dict()))
    with pipe.loader(workers=2, start_method=start_method) as loader:
        loader.load_state_dict(state)
        assert head + checked(loader) == whole


def test_ranks_share_the_cells(paths):
    pipe = cellpipes.open(paths).shuffle(seed=0, window=600).batch(32)
    found = [batch for rank in range(3) for batch in epoch(pipe, rank=rank, world_size=3)]
    assert sorted(np.concatenate(found)) == list(range(len(VALUES)))


@pytest.mark.parametrize("limit", [1 << 28, 50_000])
def test_a_released_checkpoint_keeps_its_order(paths, monkeypatch, limit):
    monkeypatch.setattr("cellpipes._runtime.kept.LARGEST", limit)
    pipe = cellpipes.open(paths).shuffle(seed=3).batch(8)
    with pipe.loader() as loader:
        loader.load_state_dict(json.loads(RELEASED_STATE))
        rest, state = checked(islice(loader, 100)), loader.state_dict()
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        rest += checked(loader)
    assert hashlib.sha256(json.dumps(rest).encode()).hexdigest().startswith(RELEASED_REST)


def test_a_checkpoint_from_when_128_files_were_mixed_keeps_its_order(paths):
    state = json.loads(RELEASED_STATE)
    state["settings"] = {"seed": 3, "block": 4, "window": 1200, "row groups": 268687828851862}
    state["identity"] |= {"barcodes": "9800 cells, 0523284d87ad30a4", "cells": 9800, "size": 64}
    cells = cellpipes.open(paths * 4)
    for source in (cells, cells.cache()):
        with source.shuffle(seed=3, block=4, window=1200).batch(64).loader() as loader:
            loader.load_state_dict(state)
            rest = checked(islice(loader, 10), np.vstack([VALUES] * 4))
        assert hashlib.sha256(json.dumps(rest).encode()).hexdigest().startswith("96e2392e8f0aeeb1")


@pytest.fixture
def small_windows(monkeypatch):
    """Make the list too large for one window of decoded rows."""
    for module in ("_plan.profile", "_obs.ordering"):
        monkeypatch.setattr(f"cellpipes.{module}.GROUPED_WINDOW_BYTES", 200_000)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A file of counts and one of fractions, with their values."""
    folder, counts = tmp_path_factory.mktemp("wide"), np.random.default_rng(0).poisson(1, (30, 300))
    values = [counts.astype(np.float32), counts.astype(np.float32) / 7]
    return [(write(anndata.AnnData(sp.csc_matrix(x)), folder / f"{i}.h5ad"), x) for i, x in enumerate(values)]


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kinds", [[0] * 40, [1] * 40, [0, 1] * 20], ids=["counts", "fractions", "both"])
def test_a_window_holds_more_cells_of_counts(wide, kinds, workers):
    files, values = zip(*(wide[kind] for kind in kinds), strict=True)
    with cellpipes.open(list(files)).shuffle(seed=0).batch(32).loader(workers=workers) as loader:
        assert sorted(np.concatenate(checked(loader, np.vstack(values)))) == list(range(1200))
        cells_in_window = loader.state_dict()["settings"]["window"]
    decoded = cells_in_window * 8 * np.count_nonzero(values[0]) / 30
    assert decoded == pytest.approx(200_000 if kinds[0] else 200_000 / 0.28, rel=0.01)


@pytest.mark.usefixtures("small_windows")
def test_a_packed_window_goes_to_a_device(wide, packed_device):
    path, values = wide[0]
    batch = next(iter(cellpipes.open([path] * 40).shuffle(seed=0).batch(8).to(packed_device).densify()))
    np.testing.assert_array_equal(batch["X"].cpu(), values[batch["index"].cpu() % 30])


def test_a_cache_has_the_values_and_takes_the_checkpoints(paths, tmp_path, conversions):
    def pipe(cells):
        return cells.shuffle(seed=0).batch(32)

    plain, cached = cellpipes.open(paths), cellpipes.open(paths).cache(tmp_path)
    assert len(conversions) == len(paths)
    cellpipes.open(paths).cache(tmp_path)
    assert len(conversions) == len(paths)
    for first, second in ((plain, cached), (cached, plain)):
        with pipe(first).loader() as loader, pipe(second).loader() as other:
            head = checked(islice(loader, 9))
            other.load_state_dict(loader.state_dict())
            assert head + checked(other) == epoch(pipe(first))


def test_a_cache_folder_notices_a_new_file(paths, tmp_path):
    last = shutil.copy(paths[0], tmp_path / "last.h5ad")
    cellpipes.open([*paths, last]).cache(tmp_path / "cache")
    write(sample(7, 40, layout="csc"), last)
    cached = cellpipes.open([*paths, last]).cache(tmp_path / "cache")
    np.testing.assert_array_equal(read_all(cached)[-40:], dense(sample(7, 40)))


def test_statistics_and_repack(paths, tmp_path, conversions):
    cells = cellpipes.open(paths)
    np.testing.assert_array_equal(cells.qc("X")["total_counts"], VALUES.sum(axis=1))
    np.testing.assert_allclose(cells.batch().statistics("X")["var"], VALUES.var(axis=0, ddof=1, dtype="f8"))
    conversions.clear()
    assert main(["repack", *map(str, paths), str(tmp_path / "all.h5ad")]) == 0
    assert len(conversions) == len(paths)
    with h5py.File(tmp_path / "all.h5ad") as file:
        np.testing.assert_array_equal(anndata.io.read_elem(file["X"]).toarray(), VALUES)


@pytest.mark.parametrize(
    "build",
    [
        lambda cells: cells.shuffle(seed=0, block=1, window=64).batch(32),
        lambda cells: cells.shuffle(seed=0, block=2, window=64).batch(32),
        lambda cells: cells.shuffle(seed=0, window=64).batch(8, by="passes"),
        lambda cells: cells.batch_from(np.random.default_rng(0).integers(0, len(VALUES), (30, 64)).tolist()),
    ],
)
def test_scattered_reads_convert_a_list_that_fits_once(paths, conversions, build):
    pipe = build(cellpipes.open(paths, obs="passes"))
    assert "within a shared budget of 1 GiB: converted CSC files" in repr(pipe)
    # Two threads may both find a file missing, and convert it.
    assert epoch(pipe, threads=1)
    assert len(conversions) == len(paths)
    assert epoch(pipe)
    assert len(conversions) == len(paths)


def test_draws_and_repeated_rows(paths, past_the_limit):
    cells = cellpipes.open(paths)
    assert len(epoch(cells.sample(300, seed=0).batch(100))) == 3
    for rows in ([], [3, 3, 1], [2449, 0, 41, 0]):
        np.testing.assert_array_equal(cells.fetch(rows)["X"].to_dense(), VALUES[rows])


def test_scattered_reads_of_a_larger_list_recommend_a_cache(paths, past_the_limit):
    cells = cellpipes.open(paths)
    with pytest.warns(UserWarning, match=r"call \.cache\(\)"):
        checked(cells.fetch(np.arange(first, len(VALUES), 60)) for first in range(8))


def test_other_features_layouts_and_empty_files(tmp_path):
    samples = [sample(0, layout="csc"), sample(1, genes=GENES[:5:-1], layout="csc"), sample(2)]
    samples += [
        sample(3, 0, layout="csc"),
        sample(4, layout="dense"),
        sample(5, layout="csc", dtype=np.uint8),
    ]
    files = [write(data, tmp_path / f"{i}.h5ad") for i, data in enumerate(samples)]
    expected = np.vstack([data.to_df().reindex(columns=GENES, fill_value=0) for data in samples] * 12)
    with cellpipes.open(files * 12, join="outer").shuffle(seed=0, window=200).batch(16).loader() as loader:
        assert sorted(np.concatenate(checked(loader, expected))) == list(range(len(expected)))


@pytest.mark.slow
def test_modalities_whose_cells_differ(tmp_path, conversions):
    rna, atac = sample(0, layout="csc"), sample(0, genes=["p", "q", "r"], layout="csc")[[7, 2, 9]].copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        mudata.MuData({"rna": rna, "atac": atac}).write(tmp_path / "a.h5mu")
    expected = np.tile(atac.to_df().reindex(rna.obs_names, fill_value=0), (LONG, 1))
    pipe = cellpipes.open([tmp_path / "a.h5mu"] * LONG, matrices="atac").shuffle(seed=0).batch(16)
    with pipe.loader() as loader:
        assert "row groups" in loader.state_dict()["settings"]
        assert sum(map(len, checked(loader, expected, "atac"))) == len(expected)
    assert conversions


def test_unsorted_repeated_and_oddly_typed_entries(tmp_path, monkeypatch, past_the_limit):
    monkeypatch.setattr("cellpipes._matrix.convert.BLOCK", 3)
    values, rows, indptr = np.arange(1, 9), np.array([2, 0, 2, 1, 1, 0, 2, 2]), [0, 0, 4, 4, 4, 8, 8]
    path = write(sample(0, 3, genes=GENES[:6], layout="csc"), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        for part, stored in (("data", values.astype(">f4")), ("indices", rows * 1.0), ("indptr", indptr)):
            replace(file, f"X/{part}", stored)
    expected = sp.csc_array((values, rows, indptr), (3, 6)).toarray()
    np.testing.assert_array_equal(read_all(cellpipes.open([path] * LONG)), np.tile(expected, (LONG, 1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*zarr.*")
def test_zarr_and_remote_files(tmp_path, conversions):
    SAMPLES[0].write_zarr(tmp_path / "a.zarr")
    path = write(SAMPLES[1], tmp_path / "b.h5ad", compression="gzip")
    with web_server(tmp_path) as server:
        pipe = cellpipes.open([tmp_path / "a.zarr", server.url(path)] * 17).shuffle(seed=0).batch(64)
        with pipe.loader() as loader:
            assert sum(map(len, checked(loader, np.tile(VALUES[:115], (17, 1))))) == 17 * 115
    assert len(conversions) >= 34


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*zarr.*")
def test_remote_zarr_stores(tmp_path):
    SAMPLES[0].write_zarr(tmp_path / "a.zarr")
    with web_server(tmp_path) as server:
        cells = cellpipes.open([server.url(tmp_path / "a.zarr")] * LONG)
        np.testing.assert_array_equal(cells.fetch([41, 0])["X"].to_dense(), VALUES[[1, 0]])


@pytest.mark.parametrize(
    ("part", "place", "value", "message"),
    [
        ("indices", 5, 40, "cell index 40 is out of range"),
        ("indices", 5, -1, "cell index -1 is out of range"),
        ("indptr", 3, 0, "indptr is decreasing"),
    ],
)
def test_damage_is_refused_when_the_file_is_read(paths, tmp_path, part, place, value, message):
    damaged = shutil.copy(paths[0], tmp_path / "damaged.h5ad")
    with h5py.File(damaged, "r+") as file:
        file["X"][part][place] = value
    with pytest.raises(ValueError, match=rf"damaged\.h5ad:X is corrupt.*{message}"):
        read_all(cellpipes.open([*paths, damaged]))


def test_a_file_that_changes_or_is_too_large(paths, tmp_path, monkeypatch):
    last = shutil.copy(paths[0], tmp_path / "last.h5ad")
    cells = cellpipes.open([*paths, last])
    write(sample(7, 40, layout="csc"), last)
    with pytest.raises(OSError, match=r"last\.h5ad has changed"):
        read_all(cells)
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "9000")
    with pytest.raises(ValueError, match=r"cellpipes repack \S*3\.h5ad"):
        cellpipes.open(paths)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*zarr.*")
def test_a_zarr_array_that_is_edited_in_place(tmp_path):
    SAMPLES[0].write_zarr(tmp_path / "a.zarr")
    cells = cellpipes.open([tmp_path / "a.zarr"] * LONG)
    zarr.open_array(tmp_path / "a.zarr/X/data")[0] = 99
    with pytest.raises(OSError, match="has changed since it was opened"):
        cells.fetch([0])


def test_more_files_than_descriptors(paths, tmp_path):
    many = [shutil.copy(paths[2], tmp_path / f"{i}.h5ad") for i in range(300)]
    with spare_descriptors(180), cellpipes.open(many, obs="passes").shuffle(0).batch(500).loader() as loader:
        assert sum(map(len, checked(loader, np.tile(dense(SAMPLES[2]), (300, 1))))) == 6000
