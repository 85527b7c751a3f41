"""Partners' matrices in later stages, on the host and on the way to a device."""

import numpy as np
import pytest

import cellpipes
from tests.partners.samples import COLUMNS, dense, joined, lists, rows_of

GENES = ["gene7", "gene2", "gene25"]
PREFIXES = ("", "control_", "neighbor_")


@pytest.fixture(scope="module")
def parts(screen):
    """Two files, of which the second did not measure the last ten genes."""
    return [screen[:120].copy(), screen[120:, :20].copy()]


def with_partners(cells, controls, size=8):
    pipe = cells.shuffle(0).batch_sets(2, size, by="line")
    return pipe.pair(controls, on="line").neighbors("obsp/graph", 3)


def open_parts(parts):
    return cellpipes.open(parts, obs=COLUMNS, join="outer", matrices={"X": "X", "z": "obsm/embedding"})


def transformed(pipe, statistics):
    for prefix in PREFIXES:
        key = f"{prefix}X"
        pipe = pipe.normalize(key, totals=f"{prefix}total", out=f"{key}_sparse").log1p(f"{key}_sparse")
        pipe = pipe.scale(key, statistics, out=f"{key}_scaled").select(f"{key}_scaled", GENES)
    return pipe


def assert_transformed(batches, screen, statistics):
    is_measured = np.ones(screen.shape, bool)
    is_measured[120:, 20:] = False
    values = screen.X.toarray() * is_measured
    scaled = (values - statistics["mean"].to_numpy()) / np.sqrt(statistics["var"].to_numpy()) * is_measured
    expected = {
        "X": values,
        "z": screen.obsm["embedding"],
        "X_sparse": np.log1p(values / screen.obs[["total"]].to_numpy() * 1e4),
        "X_scaled": scaled[:, screen.var_names.get_indexer(GENES)],
    }
    assert not joined(batches, "neighbor_mask")[0].all()
    for batch in batches:
        assert len(batch["neighbor_index"]) == 3 * len(batch["repeat"])
        for prefix in PREFIXES:
            for key, matrix in expected.items():
                found, rows = dense(batch[prefix + key]), rows_of(matrix, batch[f"{prefix}index"])
                np.testing.assert_allclose(found, rows, rtol=1e-4, atol=1e-5, err_msg=prefix + key)


@pytest.mark.parametrize("way", ["fused", "cached", "after a map"])
def test_stages_take_the_partners_keys(parts, screen, way):
    cells = open_parts(parts).cache() if way == "cached" else open_parts(parts)
    statistics = cells.batch().statistics("X")
    pipe = with_partners(cells, cells.subset("gene == 'control'"))
    pipe = transformed(pipe.map(dict) if way == "after a map" else pipe, statistics)
    assert pipe.var["neighbor_X_scaled"].index.tolist() == GENES
    assert_transformed(list(pipe), screen, statistics)


@pytest.mark.sweep
@pytest.mark.parametrize("place", ["as stored", "cached on the host", "cached on the device"])
def test_partners_go_packed_to_a_device(parts, screen, packed_device, place):
    cells = open_parts(parts)
    statistics, controls = cells.batch().statistics("X"), cells.subset("gene == 'control'")
    on_host = lists(with_partners(cells, controls, 1), "control_index", "neighbor_index", "repeat")
    if place != "as stored":
        cells = cells.cache(device=packed_device if place == "cached on the device" else None)
    pipe = transformed(with_partners(cells, controls, 1), statistics).to(packed_device)
    assert "neighbor_X: [decode], on the device" in repr(pipe)
    batches = iter(pipe)
    taken = [next(batches), next(batches)]  # Few and small, since Triton's interpreter is slow.
    assert_transformed(taken, screen, statistics)
    assert lists(taken, "control_index", "neighbor_index", "repeat") == on_host[:2]


def test_partners_on_a_device_need_the_cells_there_too(screen, packed_device):
    cells = cellpipes.open(screen)
    with pytest.raises(ValueError, match="Cache both there"):
        cells.batch().pair(cells.cache(device=packed_device), on=[])


def test_partners_from_another_file_are_matched_on_the_way_to_a_device(screen, packed_device):
    other = screen[:, ::-1].copy()
    other.obs["line"] = other.obs["line"].cat.reorder_categories(["z", "y", "x"])
    pipe = cellpipes.open(screen, obs=["line"]).cache(device=packed_device).batch(2)
    controls = cellpipes.open(other, obs=["line"])
    for on_host in (controls, controls.cache()):
        batch = next(iter(pipe.pair(on_host, on="line").densify()))
        assert np.array_equal(dense(batch["control_X"]), rows_of(screen.X, batch["control_index"]))
        assert batch["control_line"].equal(batch["line"])
    with pytest.raises(ValueError, match=r"Before \.cache\(\), call \.select"):
        pipe.pair(controls.cache(device=packed_device), on="line")


def test_a_neighbour_that_is_missing_has_no_tokens_and_no_statistics(screen):
    pipe = cellpipes.open(screen).batch(64).neighbors("obsp/graph", 3)
    batch = next(iter(pipe.tokenize("neighbor_X", 4)))
    expected = np.minimum(np.count_nonzero(rows_of(screen.X, batch["neighbor_index"]), axis=1), 4)
    assert np.array_equal(batch["neighbor_X_mask"].sum(axis=1), expected)
    assert pipe.statistics("neighbor_X").equals(pipe.statistics("X"))
    assert "neighbor_X: sparse float32 (192, 30)" in repr(pipe)
