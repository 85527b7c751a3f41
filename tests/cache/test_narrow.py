"""`Batches.cache` keeps less than `Cells.cache`, and gives the same batches and checkpoints."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes import formats
from cellpipes._formats import registry
from tests.cache.samples import counts
from tests.partners.samples import dense, make_screen, start

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*filled with zeros", "ignore:.*already logged", "ignore:Some cells have zero counts"
)
GENES = [f"g{i}" for i in (40, 3, 17, 250, 8)]


def prepared(batches, genes=GENES):
    return batches.normalize("X").log1p("X").select("X", genes).densify()


def kept(pipe):
    lines = (line.strip().rpartition(", ")[0] for line in repr(pipe).splitlines() if ": keeps " in line)
    return dict(line.split(": keeps ") for line in lines)


def assert_same(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert list(one) == list(other)
        for key, value in other.items():
            assert (type(one[key]), one[key].dtype) == (type(value), value.dtype)
            np.testing.assert_allclose(dense(one[key]), dense(value), rtol=2e-5, atol=2e-6, err_msg=key)


def sample(rng, name, genes):
    """Two modalities, each of which some cells lack."""
    rna, adt = (
        counts(30, rng.integers(99), 60)[:26, genes].copy(),
        counts(30, rng.integers(99), 12)[3:].copy(),
    )
    adt.X, adt.var_names = adt.X.toarray(), [f"p{i}" for i in range(12)]
    for part in (rna, adt):
        part.obs_names = name + part.obs_names
    return {"rna": rna, "adt": adt}


def random_pipe(seed):
    """Return a function from a way to cache cells to a random pipe over an outer join of two samples."""
    rng = np.random.default_rng(seed)
    parts = [sample(rng, "a", slice(45)), sample(rng, "b", slice(10, None))]
    cells = cellpipes.open(parts, join="outer")
    cells = cells.assign(size=rng.uniform(1, 9, len(cells)))
    which = [slice(None), rng.permutation(len(cells))[:40], rng.choice(len(cells), 50)][rng.integers(3)]
    graph = scipy.sparse.random(len(cells), len(cells), 0.05, "csr", random_state=seed)

    def build(cache):
        rng, own = np.random.default_rng(seed), cache(cells.subset(which))
        pipe = [own.shuffle(0), own.shuffle(0, block=4), own.sample(30, seed=0), own][rng.integers(4)].batch(
            7
        )
        partners = rng.choice(["pair", "neighbors", "none"])
        if partners == "pair":
            pipe = pipe.pair(cells.subset(slice(None, None, 3)), on=[])
        elif partners == "neighbors":
            pipe = pipe.neighbors(graph, 2)
        # Random stages come only where the values are counts, or a tie could fall either way.
        raw, centred = set(pipe.var), set()
        for number in range(rng.integers(2, 12)):
            key = str(rng.choice(list(pipe.var)))
            out, names = f"out{number}" if rng.random() < 0.2 else key, pipe.var[key].index
            table = pd.DataFrame(rng.uniform(0.1, 1, (len(names), 2)), names, ["mean", "var"])
            size = "".join(f"{each}_" for each in ("control", "neighbor") if key.startswith(each)) + "size"
            stages = {"select": (rng.permutation(names)[: -(-len(names) // 2)],), "scale": (table,)}
            if key not in centred:
                stages |= {"normalize": (), "log1p": (), "binarize": (), "tfidf": (table,), "clr": ()}
                stages |= {"totals": ()} if not key.startswith("out") else {}
            stages |= {"downsample": (0.5,), "bin": (5,)} if key in raw and rng.random() < 0.5 else {}
            name = rng.choice(list(stages))
            if name == "totals":
                pipe = pipe.normalize(key, 3, totals=size, out=out)
            else:
                pipe = getattr(pipe, name)(key, *stages[name], out=out)
            raw = raw - {out} if name != "select" else raw
            centred |= {out} if name == "scale" or key in centred else set()
            pipe = rng.choice([pipe.densify, lambda p=pipe: p.map(dict), pipe.pin], p=[0.1, 0.05, 0.85])()
        for key, table in pipe.var.items():
            if rng.random() < 0.85:
                names = [*rng.permutation(table.index)[:3], *["absent"] * (rng.random() < 0.2)]
                pipe = pipe.select(key, names, missing="zero")
        return pipe

    return build


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sweep
def test_random_pipes_give_the_batches_and_checkpoints_of_a_cache_of_all_features(seed, tmp_path):
    build = random_pipe(seed)
    wide, narrow = (
        build(cellpipes.Cells.cache),
        build(lambda cells: cells).cache(tmp_path if seed % 2 else None),
    )
    for key in wide.var:
        pd.testing.assert_frame_equal(narrow.var[key], wide.var[key])
        np.testing.assert_array_equal(narrow.measured[key], wide.measured[key])
    (expected, state), (found, own_state) = (start(pipe, 2, threads=1) for pipe in (wide, narrow))
    assert own_state == state
    assert_same(found, expected)
    assert_same(start(narrow, None, state, threads=1)[0], start(wide, None, state, threads=1)[0])
    if "map(" not in repr(wide):
        key = next(iter(wide.var))
        pd.testing.assert_frame_equal(narrow.statistics(key), wide.statistics(key), rtol=1e-4, atol=1e-5)


ALL, FIVE = "all 500 features", "5 of 500 features"
TABLE = pd.DataFrame({"mean": 0.5, "var": 2.0}, [f"g{i}" for i in range(500)])


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (lambda pipe: pipe.log1p("X").binarize("X").scale("X", TABLE).to("cpu").pin(), FIVE),
        (lambda pipe: pipe.densify().normalize("X"), f"{FIVE} and 1 sum for each cell"),
        (lambda pipe: pipe.binarize("X").tfidf("X", TABLE), f"{FIVE} and 1 sum for each cell"),
        (lambda pipe: pipe.clr("X").normalize("X"), f"{FIVE} and 2 sums for each cell"),
        (lambda pipe: pipe.select("X", range(300)).normalize("X"), f"{FIVE} and 1 sum for each cell"),
        (lambda pipe: pipe.select("X", range(300)).downsample("X", 0.5), "300 of 500 features"),
        (lambda pipe: pipe.select("X", range(300)).map(dict), "300 of 500 features"),
        (lambda pipe: pipe.select("X", range(300)).filter(bool), "300 of 500 features"),
        (
            lambda pipe: pipe.normalize("X", 5, out="Y").select("Y", [3, 4]).normalize("X"),
            "6 of 500 features and 1 sum for each cell",
        ),
        (lambda pipe: pipe.log1p("X", out="Y"), ALL),
        (lambda pipe: pipe.tokenize("X", 8), ALL),
        (lambda pipe: pipe.pin({torch.Tensor: lambda value, pin: value}), ALL),
        (lambda pipe: pipe.map(lambda batch: {**batch, "n": batch["X"].to_dense().sum(1)}), ALL),
    ],
)
def test_it_keeps_what_the_stages_need(stages, expected):
    pipe = stages(cellpipes.open(counts(50)).batch(16)).select("X", GENES)
    cached = pipe.cache()
    assert kept(cached) == {"X": expected}
    assert_same(cached, pipe)
    assert not kept(pipe)


@pytest.mark.parametrize("is_cached_first", [False, True])
def test_scores_need_only_the_features_of_their_components(is_cached_first):
    logged = cellpipes.open(counts(50)).batch(16).normalize("X").log1p("X")
    scaled = logged.scale("X", logged.statistics("X"), max_value=3)
    components = scaled.select("X", GENES).pca("X", 2)
    pipe = scaled.project("X", components)
    cached = scaled.select("X", GENES).cache().project("X", components) if is_cached_first else pipe.cache()
    assert kept(cached) == {"X": f"{FIVE} and 1 sum for each cell"}
    assert_same(cached, pipe)


def test_an_executor_builds_the_same_folder(tmp_path):
    counts(60).write_h5ad(tmp_path / "cells.h5ad")
    pipe = cellpipes.open(tmp_path / "cells.h5ad").batch(16).clr("X").normalize("X").select("X", GENES)
    with ThreadPoolExecutor(2) as executor, cellpipes.parallel(executor):
        cached = pipe.cache(tmp_path / "cache")
    assert_same(cached, pipe)


def test_a_random_stage_on_one_matrix_leaves_the_others_narrow():
    cells = cellpipes.open({"a": counts(50), "b": counts(50, 1)})
    pipe = cells.batch(16).downsample("a", 0.5).normalize("b").select("a", GENES).select("b", GENES)
    assert kept(pipe.cache()) == {"a": ALL, "b": f"{FIVE} and 1 sum for each cell"}


class Counted(formats.Matrix):
    """A matrix that counts the rows that are read."""

    def __init__(self, matrix):
        self.matrix, self.shape, self.dtype, self.reads = matrix, matrix.shape, matrix.dtype, []
        self.is_sparse = scipy.sparse.issparse(matrix)

    def read(self, rows):
        self.reads.append(len(rows))
        return self.matrix[rows]


def test_the_source_is_read_once_and_never_again(monkeypatch):
    data = counts(300)
    matrix = Counted(data.X)
    monkeypatch.setattr(registry, "_registered", {})
    formats.register("counted", lambda source: formats.Modality(data.obs, data.var, {"X": source}))
    pipe = prepared(cellpipes.open(matrix).shuffle(0).batch(64))
    matrix.reads.clear()
    cached = pipe.cache()
    first, second = ([batch["index"].tolist() for batch in cached] for _ in range(2))
    scaled = cached.scale("X", statistics := cached.statistics("X"))
    assert len(list(scaled)) == 5
    assert sum(matrix.reads) == 300
    assert first != second
    pd.testing.assert_frame_equal(statistics, pipe.statistics("X"))


@pytest.mark.slow
def test_a_folder_tells_needs_apart_and_is_reused(tmp_path):
    counts(60).write_h5ad(tmp_path / "cells.h5ad")
    cells, folder = cellpipes.open(tmp_path / "cells.h5ad"), tmp_path / "cache"
    start = cells.batch(32)
    sized = [cells.assign(size=np.arange(60.0) + shift).batch(32) for shift in (1, 2)]
    firsts = [
        start,
        start.normalize("X"),
        start.log1p("X").normalize("X"),
        start.binarize("X").normalize("X"),
        start.select("X", range(300)).normalize("X"),
        start.select("X", range(301)).normalize("X"),
        start.clr("X"),
        *(start.normalize("X", total).log1p("X").normalize("X") for total in (10, 20)),
        *(start.tfidf("X", TABLE * factor).normalize("X") for factor in (1, 2)),
        *(each.normalize("X", totals="size").log1p("X").normalize("X") for each in sized),
    ]
    pipes = [*(first.select("X", GENES) for first in firsts), start.select("X", GENES[::-1]), start]
    for pipe in pipes:
        assert_same(pipe.cache(folder), pipe)
    files = {path: path.stat().st_mtime_ns for path in folder.glob("*.packed")}
    assert len(files) == len(pipes)
    for pipe in (*pipes, prepared(cells.subset(slice(9, 40)).batch(8)), prepared(start).normalize("X", 5)):
        assert_same(pipe.cache(folder), pipe)
    assert {path: path.stat().st_mtime_ns for path in folder.glob("*.packed")} == files


@pytest.mark.parametrize(
    ("n_cells", "n_genes", "block"), [(2100, 260, "auto"), (200, 9000, "auto"), (200, 9000, 32)]
)
def test_a_compressed_file_gets_the_order_of_cached_cells(tmp_path, n_cells, n_genes, block):
    """So many cells are shuffled in blocks unless they are cached, and such long rows size the window."""
    counts(n_cells, n_genes=n_genes).write_h5ad(tmp_path / "cells.h5ad", compression="lzf")
    cells = cellpipes.open(tmp_path / "cells.h5ad")
    wide, narrow = (prepared(each.shuffle(0, block=block).batch(64)) for each in (cells.cache(), cells))
    (expected, state), (found, own_state) = start(wide, 3), start(narrow.cache(), 3)
    assert own_state == state
    assert_same(found, expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_sum_that_is_not_finite_keeps_all_features(value):
    data = counts(20)
    data.X.data[0] = value
    pipe = cellpipes.open(data).batch(8).densify().normalize("X").select("X", GENES)
    cached = pipe.cache()
    assert kept(cached) == {"X": ALL}
    assert_same(cached, pipe)


@pytest.mark.parametrize("row", [[1, -1, 0], [1, -4, 0]])
def test_a_total_that_normalize_refuses_is_still_refused(row):
    cells = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(np.float32([row]))))
    with pytest.raises(ValueError, match="needs a positive one"):
        list(cells.batch().normalize("X").select("X", [0]).cache())


def test_copies_of_a_cell_keep_their_own_totals():
    cells = cellpipes.open(counts(20)).subset([1, 1, 2]).assign(size=[1.0, 2.0, 3.0])
    pipe = cells.batch().normalize("X", totals="size").log1p("X").normalize("X").select("X", range(99))
    assert_same(pipe.cache(), pipe)


@pytest.mark.parametrize("prefix", ["control", "neighbor"])
def test_partners_that_are_added_later_have_all_features(prefix):
    data = make_screen()
    cells, others = cellpipes.open(data), cellpipes.open(data[:50, ::-1].copy())
    first = cells.shuffle(0).batch(32).normalize("X").select("X", [4, 2])
    later = (
        pipe.pair(others, on=[]) if prefix == "control" else pipe.neighbors("obsp/graph", 2)
        for pipe in (first.cache(), first)
    )
    assert_same(*(pipe.normalize(f"{prefix}_X") for pipe in later))


def test_neighbours_share_the_cache_of_their_cells():
    pipe = cellpipes.open(make_screen()).batch(32).neighbors("obsp/graph", 2).normalize("X")
    pipe = pipe.normalize("neighbor_X").select("X", [1, 2]).select("neighbor_X", [2, 3])
    cached = pipe.cache()
    assert kept(cached) == {"X": "3 of 30 features and 1 sum for each cell"}
    assert "neighbor_X: shares the cache of X" in repr(cached)
    assert_same(cached, pipe)


def test_each_source_of_combined_pipes_is_cached():
    sources = [counts(40, seed) for seed in range(2)]
    pipe = prepared(cellpipes.open(sources[0]).batch(16)).concat(
        prepared(cellpipes.open(sources[1]).batch(16))
    )
    expected, cached = list(pipe), pipe.cache()
    for data in sources:
        data.X.data[:] = 1
    assert_same(cached, expected)


def test_the_branches_of_a_fork_share_one_cache():
    pipe = prepared(cellpipes.open(counts(40)).shuffle(0).batch(16))
    one, other = pipe.fork(2)
    pairs = list(one.zip(other.log1p("X")).cache())
    assert_same([first for first, _ in pairs], pipe)
    assert all(torch.allclose(first["X"].log1p(), second["X"]) for first, second in pairs)


def test_a_copy_has_the_sums_and_a_pipe_that_is_gone_frees_them():
    n_cells = 100_000
    cells = cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(np.ones((n_cells, 2), np.float32))))
    pipe = cells.batch(n_cells).normalize("X", 6).select("X", [1]).densify()
    assert_same(pickle.loads(pickle.dumps(pipe.cache())), pipe)
    tracemalloc.start()
    try:
        assert_same(pipe.cache(), pipe)
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert left < 4 * n_cells


def test_a_build_reads_few_rows_at_a_time_however_few_features_it_keeps(monkeypatch):
    matrix = Counted(np.broadcast_to(np.float32(1), (400, 50_000)))
    obs, var = (pd.DataFrame(index=[f"g{i}" for i in range(size)]) for size in matrix.shape)
    monkeypatch.setattr(registry, "_registered", {})
    formats.register("counted", lambda source: formats.Modality(obs, var, {"X": source}))
    cellpipes.open(matrix).batch().normalize("X").select("X", GENES).cache()
    assert max(matrix.reads) < 100


def test_no_cells_give_no_batches():
    with pytest.warns(UserWarning, match="There are no cells"):
        pipe = prepared(cellpipes.open(counts(5)).subset([]).batch()).clr("X").select("X", [0])
    assert not list(pipe.cache())


def test_mistakes_are_named():
    for pipe in (cellpipes.indexed(np.arange(4)).batch(), cellpipes.Batches(IterableWrapper([1]))):
        with pytest.raises(TypeError, match=r"needs cells from cellpipes\.open"):
            pipe.cache()
    with pytest.raises(TypeError, match="The first argument is a folder"):
        cellpipes.open(counts(5)).batch().cache("cuda")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_real_multiome_pair_equals_scanpy_under_dataloader2(shared_data, workers):
    dataloader2 = pytest.importorskip("torchdata.dataloader2")
    paths = {key: shared_data / f"multiome_bmmc_{key}_csc.h5ad" for key in ("rna", "atac")}
    cells = cellpipes.open(paths, matrices={key: f"{key}/layers/counts" for key in paths})
    pipe, expected = cells.shuffle(seed=0).batch(64), {}
    for key, path in paths.items():
        data = anndata.read_h5ad(path)[cells.obs.index].copy()
        data.X = data.layers["counts"].astype(np.float32)
        sc.pp.normalize_total(data, target_sum=1e4)
        sc.pp.log1p(data)
        features = np.random.default_rng(0).permutation(data.var_names)[: data.n_vars // 4]
        expected[key] = data[:, features].X.toarray()
        pipe = pipe.normalize(key).log1p(key).select(key, features)
    pipe = pipe.densify().cache()
    assert all(kept(pipe)[key].startswith(f"{each.shape[1]:,} of ") for key, each in expected.items())
    stock = dataloader2.MultiProcessingReadingService(workers) if workers else None
    for service in (cellpipes.ReadingService(workers), stock):
        with dataloader2.DataLoader2(pipe, reading_service=service) as loader:
            batches = list(iter(loader))
        for key, values in expected.items():
            found = cells.collect([batch[key] for batch in batches], [batch["index"] for batch in batches])
            np.testing.assert_allclose(found, values, rtol=2e-6)
