import pickle

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from tests.catalog.samples import assert_holds, counts, labels, make, multi, quietly, read, save, to_array

ELEMENTS = ["X", "layers/counts", "raw/X", "obsm/pca", "obsm/prot"]
INDEXES = {
    "whole": None,
    "slices": np.s_[4:0:-2, 1:],
    "masks": (np.array([True, False, True, True, False]), np.array([False, True, False, True])),
    "repeats": (np.array([3, 0, 3, -1]), np.array([2, 2, 0, 2])),
    "one": (2, 1),
}


def full(form):
    adata = make("abcde", form=form, kind=pd.Categorical(list("BTBNT")), n=np.arange(5))
    adata.raw = make("abcde", "stuvwxyz", seed=1, form=form)
    adata.layers["counts"] = sp.csc_matrix(counts(5, 4, 2))
    adata.obsm["pca"] = counts(5, 7, 3)
    adata.obsm["prot"] = pd.DataFrame(counts(5, 2, 4), adata.obs_names, ["CD3", "CD4"])
    return adata


def element(adata, path):
    kind, _, key = path.partition("/")
    return to_array(adata.X if kind == "X" else adata.raw.X if kind == "raw" else getattr(adata, kind)[key])


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray], ids=["csr", "dense"])
@pytest.mark.parametrize("mode", ["memory", "backed", "lazy h5ad", "lazy zarr"])
def test_objects_and_their_views(tmp_path, form, mode):
    reference = whole = full(form)
    if mode == "backed":
        whole = ad.read_h5ad(save(reference, tmp_path / "a.h5ad"), backed="r")
    elif mode != "memory":
        pytest.importorskip("dask")
        pytest.importorskip("xarray")
        whole = quietly(ad.experimental.read_lazy, save(reference, tmp_path / f"a.{mode[5:]}"))
    for name, index in INDEXES.items():
        if mode.startswith("lazy") and name == "repeats":  # anndata cannot make this view.
            continue
        adata, expected = (
            each if index is None else quietly(each.__getitem__, index) for each in (whole, reference)
        )
        cells = pickle.loads(pickle.dumps(cellpipes.open(adata, matrices=ELEMENTS, obs=["kind", "n"])))
        for path in ELEMENTS:
            np.testing.assert_array_equal(read(cells, path), element(expected, path), f"{name} {path}")
        assert list(cells.obs.index) == list(expected.obs_names)
        assert list(cells.var["X"].index) == list(expected.var_names)
        assert list(cells.var["raw/X"].index) == list("stuvwxyz")
        assert list(cells.var["obsm/prot"].index) == ["CD3", "CD4"]
        assert labels(cells, "kind") == list(expected.obs["kind"])
        assert cells.obs["n"].tolist() == list(expected.obs["n"])
        assert adata.is_view == (index is not None)


def test_a_view_of_a_view_reads_its_parents_memory():
    adata = make(form=np.asarray)
    cells = cellpipes.open(adata[::-1, 1:][[0, 2], ::-1])
    adata.X += 1
    np.testing.assert_array_equal(read(cells), adata.X[[3, 1], :0:-1])


def test_a_backed_view_stays_on_disk_and_outlives_the_handle(tmp_path):
    reference = make()
    backed = ad.read_h5ad(save(reference, tmp_path / "a.h5ad"), backed="r")
    cells = cellpipes.open(backed[[2, 0]])
    backed.file.close()
    assert reference.X[0].data.tobytes() not in pickle.dumps(cells)
    assert_holds(cells, "X", reference[[2, 0]])
    assert_holds(cellpipes.open(backed), "X", reference)


@pytest.mark.parametrize("backed", [False, True])
def test_mudata_and_its_views(tmp_path, backed):
    rna, atac = full(sp.csr_matrix), make("fdb", "pq", seed=1, form=np.asarray)
    mdata = quietly(mudata.read_h5mu, save(multi(rna=rna, atac=atac), tmp_path / "a.h5mu"), backed=backed)
    cells = cellpipes.open(mdata, matrices={"rna": "X", "atac": "X", "raw": "rna/raw/X"})
    assert (rna.X.data.tobytes() in pickle.dumps(cells)) != backed
    assert_holds(cells, "rna", rna)
    assert_holds(cells, "atac", atac)
    assert_holds(cells, "raw", rna.raw)
    view = cellpipes.open(quietly(mdata.__getitem__, ["f", "b", "a"]))
    assert list(view.obs.index) == ["f", "b", "a"]
    assert_holds(view, "rna", rna[["b", "a"]])
    assert_holds(view, "atac", atac[["f", "b"]])


def test_lazy_barcodes_are_read_even_if_anndata_skipped_them(tmp_path):
    pytest.importorskip("dask")
    pytest.importorskip("xarray")
    adata = make()
    lazy = quietly(ad.experimental.read_lazy, save(adata, tmp_path / "a.zarr"), load_annotation_index=False)
    assert_holds(cellpipes.open(lazy[1:]), "X", adata[1:])
    assert list(cellpipes.open(lazy).obs) == []


def test_a_pickle_holds_no_unused_layer():
    adata = make(genes=[f"g{i}" for i in range(500)])
    adata.layers["unused"] = np.full(adata.shape, np.pi)
    for data in (adata, adata[1:]):
        assert np.full(4, np.pi).tobytes() not in pickle.dumps(cellpipes.open(data))
