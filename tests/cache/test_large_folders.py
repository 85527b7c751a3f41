"""A cache folder that is too large for memory. The limits are lowered, so that a small one counts as that."""

import json
from itertools import islice

import numpy as np
import pytest
from scipy.stats import entropy

import cellpipes
from cellpipes._cache.matrices import FileCache
from cellpipes._feeds import window
from cellpipes._plan import profile
from cellpipes._plan.batching import Batching
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from tests.cache.samples import counts
from tests.stages import conftest

packed_device = conftest.packed_device
DATA = counts(5000, n_genes=100)
DATA.obsm["dense"] = np.random.default_rng(0).random((5000, 7), np.float32)
VALUES = {"X": DATA.X.toarray(), "dense": DATA.obsm["dense"]}


@pytest.fixture
def cells():
    return cellpipes.open(DATA, matrices={"X": "X", "dense": "obsm/dense"}).subset(slice(100, None))


def make_large(monkeypatch):
    monkeypatch.setattr(profile, "_LARGE_FOLDER_BYTES", 1 << 20)
    monkeypatch.setattr(profile, "_PART_BYTES", 20_000)
    monkeypatch.setattr(profile, "_FOLDER_BLOCKS", 256)
    monkeypatch.setattr(window, "_LARGE_FILE_BYTES", 0)


def checked(batches):
    indices = []
    for batch in batches:
        for key, values in VALUES.items():
            np.testing.assert_array_equal(batch[key].cpu(), values[batch["index"].cpu()])
        indices.append(batch["index"].tolist())
    return indices


def settings_of(pipe):
    with pipe.loader() as loader:
        return loader.state_dict()["settings"]


@pytest.mark.parametrize("workers", [0, 2])
def test_blocks_are_read_in_file_order_and_give_the_same_batches(cells, tmp_path, monkeypatch, workers):
    make_large(monkeypatch)
    pipe, reads, copy = cells.cache(tmp_path).shuffle(seed=0).batch(64).densify(), [], FileCache.copy_into
    monkeypatch.setattr(FileCache, "copy_into", lambda *given: reads.append(given[1]) or copy(*given))
    assert settings_of(pipe) == {"seed": 0, "block": 4, "window": 1024}
    with pipe.loader(workers=workers) as loader:
        found = checked(loader)
    assert sorted(np.concatenate(found)) == list(range(100, 5000))
    assert workers or (reads and all((np.diff(slots) > 0).all() for slots in reads))
    monkeypatch.setattr(window, "_LARGE_FILE_BYTES", 1 << 60)  # As on a machine with more memory.
    assert checked(pipe) == found


def test_a_windows_rows_go_to_a_device(cells, tmp_path, monkeypatch, packed_device):
    make_large(monkeypatch)
    assert checked(islice(cells.cache(tmp_path).shuffle(seed=0).batch(8).to(packed_device).densify(), 2))


def test_only_folders_get_blocks_and_a_pipes_cache_follows_that_of_all_genes(cells, tmp_path, monkeypatch):
    make_large(monkeypatch)
    assert settings_of(cells.cache().shuffle(seed=0).batch())["block"] == 1
    narrow = cells.shuffle(seed=0).batch().select("X", [1, 2])
    assert settings_of(narrow.cache())["block"] == 1
    assert settings_of(narrow.cache(tmp_path)) == settings_of(cells.cache(tmp_path).shuffle(seed=0).batch())


def test_a_checkpoint_of_the_uniform_shuffle_keeps_its_batches(cells, tmp_path, monkeypatch):
    with cells.cache(tmp_path).shuffle(seed=0).batch(512).densify().loader() as loader:
        batches = iter(loader)
        next(batches)
        state, rest = json.dumps(loader.state_dict()), checked(batches)
    make_large(monkeypatch)
    with cells.cache(tmp_path).shuffle(seed=0).batch(512).densify().loader() as loader:
        loader.load_state_dict(json.loads(state))
        assert checked(loader) == rest


@pytest.mark.parametrize("row_bytes", [16_000, 72_000])
def test_the_default_mixes_any_number_of_sorted_labels(row_bytes):
    n_cells = 2_200_000
    large = profile.ReadProfile(n_cells, row_bytes).as_cached()
    block = profile.choose_block(large)
    assert 192 << 10 <= block * row_bytes <= 384 << 10
    order = Order("shuffle", 0, block, profile.choose_window(large, block))
    batches = next(Plan(n_cells, order, Batching(256)).epoch(0, 8).windows(3)).batches
    uniform = np.random.default_rng(0).integers(0, n_cells, (len(batches), 256))
    for n_labels in (14, 1344, 20_000):
        ours, best = (
            np.mean([entropy(np.bincount(batch * n_labels // n_cells)) for batch in some])
            for some in (batches, uniform)
        )
        assert ours >= 0.98 * best
