"""Unit tests of the private `Matrix` interface: what stages rely on, but no batch shows."""

import anndata as ad
import mudata
import numpy as np
import pytest
import scipy.sparse as sp

from cellpipes._catalog.open import open_catalog
from tests.catalog import samples
from tests.catalog.samples import make, multi, quietly, save, to_array
from tests.catalog.test_objects import ELEMENTS, element, full
from tests.catalog.test_wrappers import read


@pytest.mark.parametrize("form", [sp.csr_matrix, np.asarray], ids=["csr", "dense"])
@pytest.mark.parametrize("mode", ["memory", "h5ad", "zarr", "backed", "lazy"])
def test_every_element_and_view(tmp_path, form, mode):
    data = reference = full(form)
    if mode != "memory":
        data = save(reference, tmp_path / ("a.zarr" if mode == "zarr" else "a.h5ad"))
    if mode == "backed":
        data = ad.read_h5ad(data, backed="r")
    if mode == "lazy":
        pytest.importorskip("dask")
        pytest.importorskip("xarray")
        data = quietly(ad.experimental.read_lazy, data)
    cases = [(data, reference)]
    if isinstance(data, ad.AnnData):
        cases.append([quietly(each.__getitem__, np.s_[4:0:-2, 1:]) for each in (data, reference)])
    for source, expected in cases:
        for path, matrix in open_catalog(source, matrices=ELEMENTS).matrices.items():
            np.testing.assert_array_equal(read(matrix), element(expected, path), path)


@pytest.mark.parametrize("write", [samples.write_tenx_h5, samples.write_mtx])
def test_tenx(tmp_path, write):
    matrix = open_catalog(write(tmp_path / "a")).matrices["rna"]
    np.testing.assert_array_equal(read(matrix), samples.TENX_COUNTS[:, [0, 2, 5]])


def test_paired_and_joined_files(tmp_path):
    first, second = make("ba", "pq"), make("c", "qr", seed=1, form=np.asarray)
    paired = save(multi(rna=make("abx"), atac=first), tmp_path / "a.h5mu")
    matrix = open_catalog([paired, {"atac": second}], join="outer").matrices["atac"]
    expected = np.zeros((4, 3))
    expected[[1, 0], :2], expected[3, 1:] = to_array(first.X), second.X
    np.testing.assert_array_equal(read(matrix), expected)


@pytest.mark.parametrize("backed", [False, True])
def test_a_backed_matrix_is_known_to_be_on_disk(tmp_path, backed):
    adata = ad.read_h5ad(save(make(), tmp_path / "a.h5ad"), backed=backed and "r")
    mdata = quietly(mudata.read_h5mu, save(multi(rna=make()), tmp_path / "a.h5mu"), backed=backed)
    assert open_catalog(adata[[2, 0]]).matrices["X"].read_profile.in_memory != backed
    assert open_catalog(mdata).matrices["rna"].read_profile.in_memory != backed
