import shutil
import zlib

import anndata
import h5py
import mudata
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import cellpipes
from tests.partners.samples import COLUMNS, SLOW, dense, joined, lists, make_screen, rows_of, start

KEYS = ("index", "neighbor_index")
may_be_slow = pytest.mark.filterwarnings(f"ignore:.*{SLOW}")


def assert_drawn_from(batches, graph, k, allowed=None):
    """Each cell has as many distinct neighbours as it can, of those that are allowed."""
    graph = graph.toarray() if scipy.sparse.issparse(graph) else graph
    index, drawn, mask = joined(batches, *KEYS, "neighbor_mask")
    assert np.array_equal(mask, drawn >= 0)
    assert mask.any()
    for cell, row in zip(index, drawn.reshape(-1, k), strict=True):
        possible = set(np.flatnonzero(graph[cell])) & set(index if allowed is None else allowed)
        count = min(k, len(possible))
        assert len(set(row[:count])) == count
        assert set(row[:count]) <= possible
        assert (row[count:] == -1).all()


@may_be_slow
def test_each_cell_has_k_rows_of_its_neighbours_and_then_empty_ones(source, screen):
    cells = cellpipes.open(source, obs=COLUMNS, matrices={"X": "X", "z": "obsm/embedding"})
    batches = list(cells.shuffle(0).batch(50).neighbors("obsp/graph", 4))
    assert_drawn_from(batches, screen.obsp["graph"], 4)
    for batch in batches:
        index, mask = batch["neighbor_index"], batch["neighbor_mask"].numpy()
        assert len(index) == 4 * len(batch["index"])
        assert np.array_equal(dense(batch["X"]), rows_of(screen.X, batch["index"]))
        assert np.array_equal(dense(batch["neighbor_X"]), rows_of(screen.X, index))
        assert np.array_equal(batch["neighbor_z"], rows_of(screen.obsm["embedding"], index))
        assert np.array_equal(batch["neighbor_total"], np.where(mask, screen.obs["total"].iloc[index], 0))
        assert np.array_equal(
            batch["neighbor_line"], np.where(mask, screen.obs["line"].cat.codes.iloc[index], -1)
        )


@may_be_slow
def test_a_cell_outside_the_cells_is_never_drawn(source, screen):
    train = cellpipes.open(source).assign(row=np.arange(240)).split(0.5)[0].subset(slice(None, None, -1))
    graph, rows = screen.obsp["graph"], train.obs["row"].to_numpy()
    pipe = train.shuffle(0).batch(32)
    found = [list(pipe.neighbors(each, 3)) for each in ("obsp/graph", graph, graph[rows][:, rows])]
    assert_drawn_from(found[0], graph, 3)
    assert lists(found[0], *KEYS) == lists(found[1], *KEYS) == lists(found[2], *KEYS)
    index, row = joined(found[0], "neighbor_index", "neighbor_row")
    assert np.array_equal(np.maximum(index, 0), row)


def test_draws_are_even_whatever_the_weights_and_new_each_epoch(screen):
    graph = screen.obsp["graph"]
    cell = int(np.diff(graph.indptr).argmax())
    pipe = cellpipes.open(screen).batch_from([[cell] * 500] * 4).neighbors(graph, 2)
    drawn = joined(pipe, "neighbor_index")[0].reshape(-1, 2)
    for column in drawn.T:
        rows, times = np.unique(column, return_counts=True)
        assert rows.tolist() == graph[cell].indices.tolist()
        assert scipy.stats.chisquare(times).pvalue > 0.0001
    with cellpipes.open(screen).batch(64).neighbors(graph, 2).loader() as loader:
        assert lists(loader, *KEYS) != lists(loader, *KEYS)


def test_only_the_edges_count_and_not_how_they_are_stored(screen, tmp_path):
    graph, data = screen.obsp["graph"], screen.copy()
    # Each row backwards, with each edge twice and a stored zero.
    rows = [[0, *row.indices[::-1], *row.indices] for row in graph]
    values = np.concatenate([[0] + [1] * (len(row) - 1) for row in rows])
    odd = scipy.sparse.csr_matrix(
        (values, np.concatenate(rows), np.cumsum([0, *map(len, rows)])), graph.shape
    )
    data.obsp = {"csc": graph.tocsc(), "dense": graph.toarray(), "bool": graph.astype(bool)}
    data.write_h5ad(tmp_path / "graphs.h5ad")
    pipe = cellpipes.open(tmp_path / "graphs.h5ad").shuffle(0).batch(64)
    whole, state = start(pipe.neighbors(graph, 3), None)[0], start(pipe.neighbors(graph, 3), 1)[1]
    assert lists(pipe.neighbors(odd, 3), *KEYS) == lists(whole, *KEYS)
    for each in ("obsp/csc", "obsp/dense", "obsp/bool", graph.tocoo()):
        assert lists(start(pipe.neighbors(each, 3), None, state)[0], *KEYS) == lists(whole[1:], *KEYS)


def test_a_checkpoint_notices_one_moved_edge_and_resumes_on_workers(screen, files):
    pipe = cellpipes.open(files["plain"]).subset(slice(None, 9, -1)).shuffle(0).batch(16)
    drawing = pipe.neighbors("obsp/graph", 3).densify()
    whole, state = start(drawing, None)[0], start(drawing, 4)[1]
    rest = start(drawing, None, state, workers=2)[0]
    assert lists(rest, *KEYS, "neighbor_X") == lists(whole[4:], *KEYS, "neighbor_X")
    moved = screen.obsp["graph"].copy()
    moved.indices[-1] = 10
    for other in (pipe.neighbors(moved, 3), pipe.neighbors("obsp/graph", 4), pipe):
        with pytest.raises(ValueError, match="partners neighbor"):
            start(other, 1, state)


def test_a_plain_files_graph_is_read_only_where_a_batch_needs_it(screen, tmp_path):
    screen.write_h5ad(tmp_path / "damaged.h5ad")
    with h5py.File(tmp_path / "damaged.h5ad", "r+") as file:
        file["obsp/graph/indices"][-1] = 999
    cells = cellpipes.open(tmp_path / "damaged.h5ad")
    batches = cells.batch_from([range(200)]).neighbors("obsp/graph", 3)
    assert_drawn_from(batches, screen.obsp["graph"], 3, range(240))
    for some in (cells, cells.subset(slice(100, None))):
        with pytest.raises(ValueError, match="obsp/graph holds the column index 999"):
            list(some.batch(64).neighbors("obsp/graph", 3))


def test_a_compressed_graph_stays_in_its_file_until_the_cells_are_cached(screen, files, tmp_path):
    path = shutil.copy(files["gzip"], tmp_path)
    cells = cellpipes.open(path).subset(slice(None, None, 2))
    pipe = cells.batch(64).neighbors("obsp/graph", 3)
    cached_later = pipe.cache()
    with pytest.warns(UserWarning, match=rf"{SLOW}\. End the pipe with \.cache\(\)"):
        first_epoch = list(pipe)
    assert "KB of graph cached in memory" in repr(cached_later)
    assert lists(cached_later, "neighbor_index") == lists(first_epoch, "neighbor_index")
    assert_drawn_from(first_epoch, screen.obsp["graph"], 3)
    in_memory = cells.cache().batch(64).neighbors("obsp/graph", 3)
    cached = cells.cache(tmp_path).select("X", [0, 1]).select("X", [1]).batch(64).neighbors("obsp/graph", 3)
    assert "graph cached" not in repr(pipe)
    assert "KB of graph cached in memory" in repr(in_memory)
    assert f"KB of graph cached in {tmp_path}" in repr(cached)
    assert len(list(tmp_path.glob("*.packed"))) == 2
    (tmp_path / "gzip.h5ad").write_bytes(b"")
    assert lists(cached, *KEYS) == lists(in_memory, *KEYS) == lists(first_epoch, *KEYS)
    with pytest.raises(OSError, match=r"gzip\.h5ad"):
        list(pipe)


def test_a_small_k_draws_the_first_of_what_a_large_k_draws():
    """Long rows take a short cut, which must change nothing even if most of their entries are zeros."""
    rng = np.random.default_rng(0)
    graph = scipy.sparse.csr_matrix(np.tri(600))
    graph.data *= rng.random(graph.nnz) < rng.choice([0.02, 1], 600).repeat(np.diff(graph.indptr))
    pipe = cellpipes.open(anndata.AnnData(np.ones((600, 1), np.float32))).batch(200)
    every = joined(pipe.neighbors(graph, 600), "neighbor_index")[0].reshape(600, 600)
    assert_drawn_from(pipe.neighbors(graph, 600), graph, 600)
    for k in (1, 7, 100):
        assert np.array_equal(joined(pipe.neighbors(graph, k), "neighbor_index")[0], every[:, :k].ravel())


@pytest.mark.parametrize(("k", "checksum"), [(1, 1159883327), (6, 1364077105), (200, 1411757964)])
def test_seeded_draws_never_change(k, checksum):
    """Checkpoints rely on it."""
    graph = scipy.sparse.csr_matrix(np.tri(300))
    pipe = cellpipes.open(anndata.AnnData(np.ones((300, 1), np.float32))).shuffle(5).batch(64)
    assert zlib.crc32(joined(pipe.neighbors(graph, k), "neighbor_index")[0].astype("<i8")) == checksum


@may_be_slow
def test_stacked_files_each_bring_their_own_graph(screen, files):
    other = make_screen(50, seed=1)
    cells = cellpipes.open([files["gzip"], other, files["plain"]])
    graph = scipy.sparse.block_diag([each.obsp["graph"] for each in (screen, other, screen)], "csr")
    for some in (cells, cells.split(0.7)[0]):
        batches = list(some.shuffle(0).batch(128).neighbors("obsp/graph", 3))
        assert_drawn_from(batches, graph, 3)
    values = scipy.sparse.vstack([screen.X, other.X, screen.X])
    assert np.array_equal(dense(batches[0]["neighbor_X"]), rows_of(values, batches[0]["neighbor_index"]))
    del other.obsp["graph"]
    with pytest.raises(KeyError, match=r"no graph 'obsp/graph' in .*1"):
        cellpipes.open([screen, other]).batch().neighbors("obsp/graph", 3)


def test_a_view_and_a_backed_object_have_their_own_graphs(screen, files):
    view = screen[np.arange(239, 0, -2)]
    assert_drawn_from(cellpipes.open(view).batch(64).neighbors("obsp/graph", 3), view.obsp["graph"], 3)
    backed = anndata.read_h5ad(files["plain"], backed="r")
    assert_drawn_from(cellpipes.open(backed).batch(64).neighbors("obsp/graph", 3), screen.obsp["graph"], 3)
    backed.file.close()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_mudata_has_a_global_graph_and_one_for_each_modality(screen, tmp_path, is_stored):
    protein = screen[np.arange(239, 59, -1), :5].copy()
    protein.var_names = protein.var_names + "p"
    data = mudata.MuData({"rna": screen[:200].copy(), "protein": protein})
    data.obsp["joint"] = screen.obsp["graph"].T.tocsr()
    if is_stored:
        data.write(tmp_path / "both.h5mu")
    cells = cellpipes.open(tmp_path / "both.h5mu" if is_stored else data)
    pipe, names = cells.shuffle(0).batch(64), cells.obs.index

    def by_cell(part, name):
        graph, places = np.zeros((240, 240)), names.get_indexer(part.obs_names)
        graph[np.ix_(places, places)] = part.obsp[name].toarray()
        return graph

    assert_drawn_from(pipe.neighbors("obsp/joint", 3), by_cell(data, "joint"), 3)
    batches = list(pipe.neighbors("protein/obsp/graph", 3))
    assert_drawn_from(batches, by_cell(protein, "graph"), 3)
    index, has_rna = joined(batches, "neighbor_index", "neighbor_rna_present")
    assert np.array_equal(has_rna, (index >= 0) & names[index].isin(data["rna"].obs_names))
    with pytest.raises(KeyError, match="Choices: 'obsp/joint', 'rna/obsp/graph', 'protein/obsp/graph'"):
        pipe.neighbors("obsp/graph", 3)
    # In a stack, the cells of an item that lacks the modality have no neighbours.
    stack = cellpipes.open([{"rna": screen[:40]}, {"protein": protein}]).batch(64)
    graph = scipy.sparse.block_diag([np.zeros((40, 40)), protein.obsp["graph"]])
    assert_drawn_from(stack.neighbors("protein/obsp/graph", 3), graph, 3)


def test_mistakes_are_named(screen):
    cells, graph = cellpipes.open(screen), screen.obsp["graph"]
    for call, error, message in [
        (lambda: cells.batch().neighbors("graph", 3), KeyError, "Did you mean 'obsp/graph'"),
        (lambda: cells.batch().neighbors("rna/obsp/graph", 3), KeyError, "no graph 'rna/obsp/graph'"),
        (lambda: cells.batch().neighbors(graph, 0), ValueError, "k must be 1 or more"),
        (lambda: cells.batch().neighbors(graph.toarray(), 3), TypeError, "scipy sparse matrix"),
        (
            lambda: cells.subset([1, 2]).batch().neighbors(graph[:9], 3),
            ValueError,
            "these 2 cells, or .* 240",
        ),
        (lambda: cells.subset(slice(None, None, -1)).batch().neighbors(graph, 3), ValueError, "unclear"),
        (lambda: cells.assign(mask=True).batch().neighbors(graph, 3), ValueError, "'neighbor_mask' twice"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(("dtype", "index_dtype"), [("f4", "i4"), ("u1", "i4"), ("f4", "i8")])
def test_rows_of_any_length_are_right_in_a_batch_too_large_for_the_cpu_cache(dtype, index_dtype):
    rng = np.random.default_rng(0)
    values = (rng.integers(1, 99, (300, 900)) * (np.arange(900) < np.arange(300)[:, None] * 3)).astype(dtype)
    data = anndata.AnnData(scipy.sparse.csr_matrix(values))
    data.X.indices = data.X.indices.astype(index_dtype)
    [batch] = cellpipes.open(data).batch(300).neighbors(scipy.sparse.csr_matrix(np.tri(300)), 16)
    assert len(batch["neighbor_X"].data) > 1_000_000
    assert np.array_equal(dense(batch["neighbor_X"]), rows_of(values, batch["neighbor_index"]))
    assert np.array_equal(data.X.toarray(), values)
