"""Narrowed and cached cells give the batches of the cells that they came from."""

import gc
import json
import pickle
import warnings
import weakref

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes
from cellpipes._cache import build as placing
from cellpipes._plan import profile
from tests.cache.samples import ALL_TYPES, any_values, assert_same_bits, counts, dense


@pytest.fixture(params=["memory", "folder"])
def place(request, tmp_path):
    return tmp_path / "cache" if request.param == "folder" else None


@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_packing_is_lossless(dtype):
    matrix = any_values(dtype)
    [batch] = cellpipes.open(anndata.AnnData(matrix)).cache().batch()
    wide = {"uint16": "int32", "uint32": "int64", "uint64": "float64"}.get(dtype, dtype)
    assert batch["X"].data.numpy().tobytes() == matrix.data.astype(wide).tobytes()
    assert batch["X"].indices.tolist() == matrix.indices.tolist()
    assert batch["X"].indptr.tolist() == matrix.indptr.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint16"])
def test_a_dense_matrix_stays_dense_and_keeps_its_bits(dtype, place):
    values = any_values(dtype).data[:1500].reshape(30, 50)
    [batch] = cellpipes.open(anndata.AnnData(values)).cache(place).batch()
    assert_same_bits(batch["X"], torch.from_numpy(values.astype("int32" if dtype == "uint16" else dtype)))


@pytest.mark.parametrize("width", [1, 2**16 + 1, 3_088_286_401])
def test_any_width(width):
    columns = np.unique(np.array([0, width // 3, width - 1]))
    matrix = scipy.sparse.csr_matrix((columns + 1.0, columns, [0, 0, len(columns)]), shape=(2, width))
    data = anndata.AnnData(obs=pd.DataFrame(index=["a", "b"]), obsm={"wide": matrix})
    [batch] = cellpipes.open(data, matrices={"X": "obsm/wide"}).cache().batch()
    assert (batch["X"].indices.tolist(), batch["X"].data.tolist()) == (
        columns.tolist(),
        (columns + 1).tolist(),
    )


@pytest.mark.parametrize(
    ("name", "element"),
    [
        ("multiome_bmmc_rna_csc.h5ad", "layers/counts"),
        ("multiome_bmmc_atac_csc.h5ad", "layers/counts"),
        ("tenx_v3_descending_indices.h5", "rna/X"),
    ],
)
def test_real_counts_take_two_bytes_each_and_a_little_for_each_cell(shared_data, tmp_path, name, element):
    cells = cellpipes.open(shared_data / name, matrices={"X": element})
    cells.cache(tmp_path)
    [file] = tmp_path.glob("*.packed")
    assert file.stat().st_size <= 2.05 * np.count_nonzero(dense(cells)) + 30 * len(cells)


def test_paired_and_stacked_cells_keep_their_masks_labels_and_features(tmp_path, place, monkeypatch):
    monkeypatch.setattr(profile, "_PART_BYTES", 20_000)
    counts(90).write_h5ad(tmp_path / "rna.h5ad", compression="gzip")
    counts(90, 1, 70)[::-2].copy().write_h5ad(tmp_path / "atac.h5ad")
    samples = [{"rna": tmp_path / "rna.h5ad", "atac": tmp_path / "atac.h5ad"}, {"rna": counts(40, 2, 600)}]
    cells = cellpipes.open(samples, obs=["rna:donor"], join="outer").subset([129, 3, 3, *range(100, 10, -1)])
    cells = cells.assign(place=np.arange(len(cells)))
    cached = cells.cache(place)
    pd.testing.assert_frame_equal(cached.obs, cells.obs)
    for key in ("rna", "atac"):
        pd.testing.assert_frame_equal(cached.var[key], cells.var[key])
        np.testing.assert_array_equal(cached.measured[key], cells.measured[key])
    for choose in (
        lambda c: c,
        lambda c: c.split(0.5)[1].shuffle(3, block=1),
        lambda c: c.sample(50, seed=1),
    ):
        for found, expected in zip(choose(cached).batch(16), choose(cells).batch(16), strict=True):
            assert list(found) == list(expected)
            for key in found:
                assert_same_bits(found[key], expected[key])
    assert_same_bits(cached.fetch([5, 0])["atac"], cells.fetch([5, 0])["atac"])


def test_a_cache_needs_its_source_no_more_and_shuffles_uniformly(tmp_path, place):
    data = counts(3000, n_genes=20)
    data.write_h5ad(tmp_path / "cells.h5ad", compression="gzip")
    cells = cellpipes.open(tmp_path / "cells.h5ad")
    cached = cells.cache(place)
    assert "block=1," not in repr(cells.shuffle(0))
    assert "block=1," in repr(cached.shuffle(0))
    (tmp_path / "cells.h5ad").unlink()
    np.testing.assert_array_equal(dense(cached), data.X.toarray())


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_and_pickles_read_a_cache(place, method):
    data = counts()
    cached = cellpipes.open(data).select("X", ["g9", "g2"]).cache(place)
    with cached.batch(50).densify().loader(2, start_method=method) as loader:
        np.testing.assert_array_equal(torch.cat([b["X"] for b in loader]), data[:, ["g9", "g2"]].X.toarray())
    np.testing.assert_array_equal(dense(pickle.loads(pickle.dumps(cached))), dense(cached))


def test_a_checkpoint_of_uncached_cells_resumes_on_cached_ones(tmp_path):
    counts(3000, n_genes=20).write_h5ad(tmp_path / "cells.h5ad", compression="gzip")
    cells = cellpipes.open(tmp_path / "cells.h5ad").select("X", [3, 1])
    with cells.shuffle().batch(100).loader() as first:
        batches = iter(first)
        next(batches)
        state, rest = json.dumps(first.state_dict()), [batch["index"].tolist() for batch in batches]
    with cells.cache().shuffle().batch(100).loader() as second:
        second.load_state_dict(json.loads(state))
        assert [batch["index"].tolist() for batch in second] == rest
    other = cellpipes.open(tmp_path / "cells.h5ad").select("X", [1, 3])
    with pytest.raises(ValueError, match="matrix X"):
        other.shuffle().batch(100).loader().load_state_dict(json.loads(state))


@pytest.mark.parametrize("form", ["sparse", "dense", "gzip", "cached"])
def test_select_narrows_at_the_source(form, tmp_path):
    data = source = counts()
    if form == "dense":
        source = anndata.AnnData(data.X.toarray(), var=data.var)
    elif form == "gzip":
        data.write_h5ad(source := tmp_path / "cells.h5ad", compression="gzip")
    cells = cellpipes.open(source).cache() if form == "cached" else cellpipes.open(source)
    with pytest.warns(UserWarning, match="1 of the 4 features") as seen:
        narrow = cells.select("X", ["g7", "new", "g0", "g300"], missing="zero")
    assert seen[0].filename == __file__
    expected = data.X.toarray()[:, [7, 0, 0, 300]] * [1, 0, 1, 1]
    for each in (narrow, narrow.cache()):
        np.testing.assert_array_equal(dense(each), expected)
        np.testing.assert_array_equal(each.var["X"]["length"], [7, np.nan, 0, 300])
        assert each.measured["X"].tolist() == [[True, False, True, True]]
        np.testing.assert_array_equal(dense(each.select("X", ["g300", "g7"])), expected[:, [3, 0]])
        [batch] = each.batch(400).normalize("X", 1).select("X", ["g0"]).densify()
        np.testing.assert_allclose(batch["X"][:, 0], expected[:, 2] / expected.sum(1).clip(1), rtol=1e-6)
    assert len(cells.var["X"]) == 500


def test_a_cache_keeps_neither_its_source_nor_an_earlier_cache_alive():
    data = counts()
    values, wide = weakref.ref(data.X), cellpipes.open(data).cache()
    packed, expected = weakref.ref(wide._selection.reader.matrices["X"]), data.X[:, [4]].toarray()
    narrow = wide.select("X", ["g4"]).cache()
    del data, wide
    gc.collect()
    assert (values(), packed()) == (None, None)
    np.testing.assert_array_equal(dense(narrow), expected)


def test_no_cells_and_no_values(place):
    with pytest.warns(UserWarning, match="There are no cells"):
        assert list(cellpipes.open(counts()).subset([]).cache(place).batch()) == []
    zeros = anndata.AnnData(scipy.sparse.csr_matrix((3, 4), dtype=np.float32))
    np.testing.assert_array_equal(dense(cellpipes.open(zeros).cache(place)), np.zeros((3, 4)))


def test_rows_that_do_not_fit_in_memory_name_their_size_and_the_choices(monkeypatch):
    data = counts()
    monkeypatch.setattr(placing, "free_memory", lambda: 2 * data.X.nnz)
    with pytest.raises(MemoryError, match=r'need about 13\d KB.*\.cache\("folder"\).*\.select\(\)'):
        cellpipes.open(data).cache()
    monkeypatch.setattr(placing, "free_memory", lambda: 3 * data.X.nnz)  # Less than the worst case.
    np.testing.assert_array_equal(dense(cellpipes.open(data).cache()), data.X.toarray())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda cells: cells.shuffle().cache(), ValueError, r"\.cache\(\.\.\.\)\.shuffle"),
        (lambda cells: cells.cache("cuda"), TypeError, 'device="cuda"'),
        (lambda cells: cells.cache(True), TypeError, "path of a folder"),
        (lambda cells: cells.cache(""), ValueError, "empty"),
        (lambda cells: cells.cache("s3://bucket/cache"), ValueError, "this machine"),
        (lambda cells: cells.cache(__file__), NotADirectoryError, "is a file"),
        (lambda cells: cells.select("rna", [0]), KeyError, "no matrix 'rna'"),
        (lambda cells: cellpipes.indexed(np.arange(3)).cache(), TypeError, "cellpipes.open"),
    ],
)
def test_slips(call, error, message):
    with pytest.raises(error, match=message):
        call(cellpipes.open(counts(5)))


def test_the_cpu_is_the_cache_in_memory():
    assert "cached in memory" in repr(cellpipes.open(counts(5)).cache(device="cpu"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "cells.zarr"
    counts(4000).write_zarr(path)
    return path


def advice(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in seen if ".cache()" in str(each.message)]


def test_wasteful_reads_warn_once_and_others_never(store):
    def epochs(cells):
        return advice(lambda: [list(cells.batch(16)) for _ in range(3)])

    def few():
        return cellpipes.open(store).subset(slice(None, None, 100))

    [message] = epochs(few())
    assert "cells.zarr:X" in message
    assert len(epochs(cellpipes.open(store).sample(40, seed=0))) == 1
    cells = cellpipes.open(store)
    assert advice(lambda: cells.fetch([7])) == []
    assert len(advice(lambda: [cells.fetch([row]) for row in range(0, 4000, 100)])) == 1
    assert epochs(few().cache()) == epochs(cellpipes.open(store).shuffle(0)) == []
    assert epochs(cellpipes.open(store).subset(slice(0, 1000))) == []
