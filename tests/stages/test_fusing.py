"""Fusing, caching and devices change the speed alone."""

import anndata
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from tests.stages.random_pipes import (
    PLAIN,
    WITH_TABLES,
    add_stages,
    assert_batches,
    random_data,
    random_stages,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*filled with zeros", "ignore:Some cells have zero counts", "ignore:.*already logged, by"
)


def seeds(first, plain, with_tables):
    return [*range(first, first + plain), *range(first + 500, first + 500 + with_tables)]


def random_case(seed):
    rng, is_plain = np.random.default_rng(seed), seed % 1000 < 500
    data = random_data(rng) if is_plain else random_data(rng, ["float32"])
    return rng, data, *random_stages(rng, data, PLAIN if is_plain else WITH_TABLES)


def batched(cells, size=3):
    return cells.shuffle(seed=1, block=1).batch(size)


def opened(source):
    return cellpipes.open(source, obs=["label", "age"])


def order_of(data, size=3):
    return [batch.tolist() for batch in batched(cellpipes.indexed(np.arange(data.n_obs)), size)]


@pytest.mark.parametrize("seed", seeds(0, 60, 30))
@pytest.mark.sweep
def test_random_pipes_equal_numpy_fused_or_not_and_cached_or_not(seed, tmp_path):
    rng, data, stages, expected = random_case(seed)
    data.write_h5ad(tmp_path / "cells.h5ad", compression=rng.choice([None, "gzip"]))
    held, stored, order = opened(data), opened(tmp_path / "cells.h5ad"), order_of(data)
    for cells in (held, stored, stored.cache(), held.cache(tmp_path / "cache")):
        pipe = add_stages(batched(cells), stages)
        assert_batches(pipe.loader(threads=1), data, expected, order)
    # The cache may come after any stage, and again at the end.
    split = rng.integers(len(stages) + 1)
    early = add_stages(add_stages(batched(stored), stages[:split]).cache(tmp_path / "cache"), stages[split:])
    for narrow in (add_stages(batched(stored), stages).cache(), early, early.cache(tmp_path / "cache")):
        assert_batches(narrow.loader(threads=1), data, expected, order)
    # A map keeps the stages on either side of it apart.
    assert_batches(add_stages(batched(held).map(dict), stages), data, expected, order)
    assert_batches(
        add_stages(batched(held).map(dict), stages, lambda pipe: pipe.map(dict)), data, expected, order
    )
    if seed % 6 == 0:
        with pipe.loader(workers=1) as loader:
            assert_batches(loader, data, expected, order)


@pytest.mark.parametrize("seed", seeds(1000, 24, 12))
@pytest.mark.sweep
def test_random_pipes_equal_numpy_on_a_device(seed, packed_device, tmp_path):
    rng, data, stages, expected = random_case(seed)
    data.write_h5ad(tmp_path / "cells.h5ad", compression=rng.choice([None, "gzip"]))
    stored, order, split = opened(tmp_path / "cells.h5ad"), order_of(data, 5), rng.integers(len(stages) + 1)
    cells = [stored, stored.cache(), stored.cache(tmp_path / "cache"), stored.cache(device=packed_device)][
        seed % 4
    ]
    pipe = add_stages(add_stages(batched(cells, 5), stages[:split]).pin().to(packed_device), stages[split:])
    assert "[decode" in repr(pipe)
    with pipe.loader(workers=int(seed % 5 == 0), threads=1) as loader:
        assert_batches(loader, data, expected, order, packed_device)
    narrow = pipe.cache(device=packed_device if seed % 4 > 1 else None)
    assert_batches(narrow.loader(threads=1), data, expected, order, packed_device)


@pytest.mark.parametrize("seed", seeds(2000, 20, 12))
@pytest.mark.sweep
def test_random_pipes_equal_numpy_in_torch_operations(seed, device):
    _, data, stages, expected = random_case(seed)
    pipe = add_stages(batched(opened(data), 9).to(device).map(dict), stages)
    assert_batches(pipe, data, expected, order_of(data, 9), device)


SPOILT = np.array([[1, 0, np.nan, 0], [2, 0, 0, 6], [0, 0, 0, 0], [np.inf, 0, 0, 1]], np.float32)
SPOILT_RUNS = {
    "sparse": (lambda pipe: pipe.normalize("X", 8).densify(), lambda x: np.where(x == 0, 0, scaled(x))),
    "dense": (lambda pipe: pipe.densify().normalize("X", 8), lambda x: scaled(x)),
    "dropped": (lambda pipe: pipe.densify().normalize("X", 8).select("X", [1]), lambda x: scaled(x)[:, [1]]),
    "absent": (
        lambda pipe: pipe.densify().normalize("X", 8).select("X", ["1", "new"], missing="zero"),
        lambda x: np.pad(scaled(x)[:, [1]], ((0, 0), (0, 1))),
    ),
    "binary": (lambda pipe: pipe.densify().normalize("X", 8).binarize("X"), lambda x: scaled(x) != 0),
}


def scaled(values):
    totals = values.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return values * (8 / np.where(totals, totals, 8))


@pytest.mark.parametrize("run", SPOILT_RUNS)
def test_nan_spreads_as_it_would_one_stage_at_a_time(run, packed_device):
    build, reference = SPOILT_RUNS[run]
    pipe = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(SPOILT))).batch()
    for start in (pipe, pipe.to(packed_device)):
        np.testing.assert_allclose(next(iter(build(start)))["X"].cpu(), reference(SPOILT), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log1p_equals_numpy_for_any_float(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(limits.tiny), np.log(limits.max), 20_000))
    special = [0, -1 + limits.epsneg, np.inf, -np.inf, np.nan, limits.max, limits.tiny, limits.eps]
    negative = -sizes[sizes < 0.99]
    values = np.concatenate([sizes, negative, rng.uniform(-1, 3, 20_000), special]).astype(dtype)[None]
    [batch] = cellpipes.open(anndata.AnnData(values)).batch().log1p("X").select("X", np.arange(values.size))
    with np.errstate(all="ignore"):
        expected = np.log1p(values.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(batch["X"], expected, rtol=3 * limits.eps, atol=limits.smallest_subnormal)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_outputs_larger_than_the_cpu_cache_equal_numpy(is_sparse):
    """The width is odd, so rows begin anywhere in a cache line."""
    counts = np.random.default_rng(0).poisson(2, (400, 4099)).astype(np.float32)
    rows = cellpipes.CSR(scipy.sparse.csr_matrix(counts)) if is_sparse else counts
    pipe = cellpipes.Batches(IterableWrapper([{"X": rows}], deepcopy=False))
    logs = np.log1p(counts.astype(np.float64))
    for stages, expected in [
        (pipe.binarize("X"), counts != 0),
        (pipe.log1p("X"), logs),
        (pipe.normalize("X").log1p("X"), np.log1p(counts * 1e4 / counts.sum(axis=1, keepdims=True))),
        (pipe.log1p("X").normalize("X"), logs * 1e4 / logs.sum(axis=1, keepdims=True)),
    ]:
        [batch] = stages
        np.testing.assert_allclose(batch["X"].to_dense(), expected, rtol=1e-6)


def test_repr_shows_what_is_fused_and_that_dropped_values_are_not_computed():
    pipe = cellpipes.open(anndata.AnnData(scipy.sparse.eye(9, format="csr", dtype="f4"))).batch()
    prepared = pipe.normalize("X").log1p("X").select("X", [4, 2, 1]).select("X", [0, 1]).densify()
    assert "X: [read, sum, select 2, scale, log1p, densify]" in repr(prepared)
    assert "X: [read, log1p, sum, select 1, scale]" in repr(pipe.log1p("X").normalize("X").select("X", [0]))
    assert "Y: [read X, log1p]" in repr(pipe.log1p("X", out="Y"))
    assert "X: [decode, sum, select 2, scale, log1p, densify], on the device" in repr(prepared.to("cuda"))
    assert "fused" not in repr(pipe)


@pytest.mark.parametrize(
    ("workers", "build", "names"),
    [
        (0, lambda pipe: pipe.densify().pin(), {"read", "densify", "pin"}),
        (1, lambda pipe: pipe.densify().pin(), {"read", "densify", "pin"}),
        (0, lambda pipe: pipe.log1p("X").select("X", [0]).densify(), {"read", "log1p", "select", "densify"}),
    ],
)
def test_stats_name_each_stage_of_a_fused_pass(workers, build, names):
    with build(batched(opened(random_data(np.random.default_rng(0))))).loader(workers) as loader:
        list(loader)
        seconds = loader.stats().stage_seconds
    assert set(seconds) == names
    assert all(seconds[name] > 0 for name in names - {"pin"})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("workers", [0, 1])
def test_repeats_are_summed_past_the_stored_type(dtype, workers):
    large = np.iinfo(dtype).max
    arrays = np.array([7] * 40 + [large] * 3, dtype), [0] * 40 + [1] * 3, [*range(41), 43]
    cells = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(arrays, shape=(41, 2))))
    expected = [[7, 0]] * 40 + [[0, 3 * large]]
    for build in (
        lambda pipe: pipe.densify(),
        lambda pipe: pipe.select("X", [0, 1]).densify(dtype=torch.int32),
    ):
        with build(cells.batch(1)).loader(workers, threads=1) as loader:
            assert torch.cat([batch["X"] for batch in loader]).tolist() == expected
    with cells.batch(1).loader(workers, threads=1) as loader:
        batches = [batch["X"] for batch in loader]
    assert [batch.dtype for batch in batches] == [getattr(torch, dtype)] * 40 + [torch.int64]
    assert batches[-1].data.tolist() == [3 * large]
    with pytest.raises(OverflowError, match=f"{3 * large}, does not fit its type, {dtype}"):
        cells.cache()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_real_multiome_pair_equals_scanpy(shared_data, workers):
    paths = {key: shared_data / f"multiome_bmmc_{key}_csc.h5ad" for key in ("rna", "atac")}
    cells = cellpipes.open(paths, matrices={key: f"{key}/layers/counts" for key in paths})
    pipe, expected = cells.cache().shuffle(seed=0).batch(64), {}
    for key, path in paths.items():
        data = anndata.read_h5ad(path)[cells.obs.index].copy()
        data.X = data.layers["counts"].astype(np.float32)
        sc.pp.normalize_total(data, target_sum=1e4)
        sc.pp.log1p(data)
        features = np.random.default_rng(0).permutation(data.var_names)[: data.n_vars // 4]
        expected[key] = data[:, features].X.toarray()
        pipe = pipe.normalize(key).log1p(key).select(key, features)
    pipe = pipe.densify().pin()
    assert all(
        f"{key}: [read, sum, select {x.shape[1]:,}, scale, log1p, densify]" in repr(pipe)
        for key, x in expected.items()
    )
    with pipe.loader(workers) as loader:
        batches = list(loader)
    for key, values in expected.items():
        found = cells.collect([batch[key] for batch in batches], [batch["index"] for batch in batches])
        np.testing.assert_allclose(found, values, rtol=2e-6)
