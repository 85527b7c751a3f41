import anndata
import h5py
import numpy as np
import pytest

import cellpipes
from tests.catalog import samples
from tests.catalog.samples import make, multi, save, to_array
from tests.formats.servers import web

__all__ = ["web"]


@pytest.mark.parametrize("ending", ["h5mu", "zarr"])
@pytest.mark.parametrize("server", [pytest.param("s3", marks=pytest.mark.slow), "web"])
def test_a_collection_of_remote_files(request, tmp_path, server, ending):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    served = request.getfixturevalue(server)
    publish = served.upload if server == "s3" else served.url
    rna, atac = make("ab", ["NA", "CD3"], kind=["B", "T"]), make("cb", "pq", seed=1)
    urls = [
        publish(save(multi(rna=rna, atac=atac), tmp_path / f"my data.{ending}")),
        publish(samples.write_tenx_h5(tmp_path / "filtered.h5", [0, 2])),
    ]
    cells = cellpipes.open(urls, obs="kind")
    (batch,) = cells.batch(8).densify()
    assert list(cells.obs.index) == ["a", "b", "c", *samples.TENX_BARCODES]
    np.testing.assert_array_equal(batch["rna"], [*to_array(rna.X), [0, 0], *samples.TENX_COUNTS[:, [2, 0]]])
    np.testing.assert_array_equal(batch["atac"][[2, 1]], to_array(atac.X))
    assert batch["atac_present"].tolist() == [False, True, True] + [False] * 4
    assert batch["kind"].tolist() == [0, 1] + [-1] * 5


def test_a_web_server_that_lists_no_folders(web, tmp_path):
    pytest.importorskip("aiohttp")
    web.lists_folders = False
    matrix = samples.write_mtx(tmp_path, prefix="GSM1_", zipped=True) / "GSM1_matrix.mtx.gz"
    (batch,) = cellpipes.open(web.url(matrix)).batch(4).densify()
    np.testing.assert_array_equal(batch["rna"], samples.TENX_COUNTS[:, [0, 2, 5]])
    rna = make()
    (batch,) = cellpipes.open(web.url(save(multi(rna=rna), tmp_path / "a.zarr"))).batch(4).densify()
    np.testing.assert_array_equal(batch["rna"], to_array(rna.X))


@pytest.mark.parametrize("kind", ["latest", "h5mu", "Cell Ranger"])
def test_remote_files_open_without_h5py(web, tmp_path, monkeypatch, kind):
    """h5py holds one lock while it waits for a server, so with it a list would open one file at a time."""
    pytest.importorskip("aiohttp")
    rna, path = make(), tmp_path / "a.h5mu"
    if kind == "latest":
        with h5py.File(path, "w", libver="latest") as file:
            anndata.io.write_elem(file, "/", rna, dataset_kwargs={"compression": "gzip"})
    elif kind == "h5mu":
        save(multi(rna=rna), path)
    else:
        samples.write_tenx_h5(path, [0, 2])
    monkeypatch.delattr(h5py.h5f, "open")
    (batch,) = cellpipes.open([{"rna": web.url(path)}] * 2).batch(100).densify()
    expected = samples.TENX_COUNTS[:, [0, 2]] if kind == "Cell Ranger" else to_array(rna.X)
    np.testing.assert_array_equal(batch["rna"], np.tile(expected, (2, 1)))
