import itertools
import pickle
import sys

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp

from cellpipes._storage import FileChangedError, Location, http, network, open_container
from tests.storage.files import ZARR, assert_reads, counts, open_matrix, write_hdf5, write_zarr

VALUES = counts()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(network, "PAUSES", (0.001,) * len(network.PAUSES))


@pytest.fixture(params=["local", "web", pytest.param("s3", marks=pytest.mark.slow)])
def publish(request):
    if request.param == "local":
        return str
    return (
        request.getfixturevalue("web").url if request.param == "web" else request.getfixturevalue("s3").upload
    )


def test_locations(tmp_path, publish):
    (tmp_path / "mes données/inner").mkdir(parents=True)
    (tmp_path / "mes données/inner/c").write_bytes(b"c")
    (tmp_path / "mes données/a é.tsv").write_bytes(b"one\ntwo\n")
    folder = pickle.loads(pickle.dumps(Location(publish(tmp_path / "mes données") + "/")))
    file, inner = folder.children()
    assert (folder.basename, file.basename, inner.basename) == ("mes données", "a é.tsv", "inner")
    assert file.parent == folder
    assert [(x.exists(), x.is_dir()) for x in (file, inner, folder / "a")] == [(1, 0), (1, 1), (0, 0)]
    with file.open() as stream:
        assert list(stream) == [b"one\n", b"two\n"]
    assert open_container(folder) is None
    assert open_container(file) is None
    with pytest.raises(FileNotFoundError, match="missing"):
        open_container(folder / "missing")


def test_local_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b"
    assert {Location(text).name for text in ("~/a b", "a b", "./a b/", path, path.as_uri())} == {str(path)}


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
def test_files_as_anndata_writes_them(tmp_path, publish, name):
    cells = ad.AnnData(sp.csr_matrix(VALUES), obs={"n": np.arange(61)})
    (cells.write_zarr if name == "x.zarr" else cells.write_h5ad)(tmp_path / name)
    container = pickle.loads(pickle.dumps(open_container(Location(publish(tmp_path / name)))))
    with container.root() as root:
        assert {"X", "obs"} <= set(root.keys())
        assert ad.io.read_elem(root["obs"])["n"].tolist() == list(range(61))
    assert_reads(container.matrix("X"), VALUES)


def test_zarr_on_a_server_that_lists_nothing(tmp_path, web):
    web.lists_folders = False
    assert_reads(open_matrix(web.url(write_zarr(tmp_path / "x", VALUES))), VALUES)


def test_only_what_is_asked_for_is_fetched_in_few_requests(tmp_path, web):
    values = counts((2000, 1000))
    path = write_hdf5(tmp_path / "x", values, "dense", chunks=None)
    matrix = open_matrix(web.url(path) + "?signature=abc")
    assert matrix.layout.chunk_rows > 0
    web.requests.clear()
    assert_reads(matrix, values, [*range(100, 140, 2), *range(1500, 1540)])
    assert len(web.requests) == 2
    assert web.bytes_sent < path.stat().st_size / 8


@pytest.mark.parametrize("fault", ["drop", "cut", "short", 503, 429])
@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_passing_faults_are_retried(tmp_path, web, fault, write):
    url = web.url(write(tmp_path / "x", VALUES[:15]))
    web.faults = iter([fault, None, None, fault])
    matrix = open_matrix(url)
    web.faults = iter([fault] * 3)
    assert_reads(matrix, VALUES[:15])
    assert next(web.faults, None) is None


@pytest.mark.parametrize(
    ("fault", "error"), [("cut", ConnectionError), (500, ConnectionError), (403, PermissionError)]
)
def test_lasting_faults_end_in_an_error(tmp_path, web, fault, error):
    url = web.url(write_hdf5(tmp_path / "x", VALUES))
    matrix = open_matrix(url)
    web.faults, web.requests = itertools.repeat(fault), []
    with pytest.raises(error, match=url):
        matrix.read(np.array([3]))
    assert len(web.requests) <= (1 if fault == 403 else 10)


def test_server_that_ignores_ranges(tmp_path, web, monkeypatch):
    web.serves_ranges = False
    sharded = write_zarr(tmp_path / "z", VALUES, **ZARR["v3-sharded-blosc"])
    for path in (write_hdf5(tmp_path / "x", VALUES), sharded):
        assert_reads(open_matrix(web.url(path)), VALUES)
    monkeypatch.setattr(http, "WHOLE_LIMIT", 1000)
    with pytest.raises(OSError, match="ignores range requests"):
        open_matrix(web.url(write_hdf5(tmp_path / "large", VALUES)))


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_replaced_on_a_web_server(tmp_path, web, write):
    matrix = open_matrix(web.url(write(tmp_path / "x", VALUES)))
    write(tmp_path / "x", VALUES * 2)
    with pytest.raises(FileChangedError, match="replaced"):
        matrix.read(np.array([3]))


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_replaced_in_a_bucket(tmp_path, s3, write):
    url = s3.upload(write(tmp_path / "x", VALUES[:9]))
    matrix = open_matrix(url)
    s3.upload(write(tmp_path / "x", VALUES[:10] * 2), url)
    with pytest.raises(FileChangedError, match="replaced"):
        matrix.read(np.array([3]))


@pytest.mark.slow
def test_dropped_connections_to_a_bucket(tmp_path, s3):
    values = counts((100, 1000))
    matrix = open_matrix(s3.upload(write_hdf5(tmp_path / "x", values, chunks=None)))
    s3.proxy.drops = 3
    assert_reads(matrix, values)
    assert s3.proxy.drops == 0


def test_missing_fsspec(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=r"http://127\.0\.0\.1/x.*`remote` extra"):
        Location("http://127.0.0.1/x").exists()
