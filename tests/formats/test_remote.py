import base64
import itertools
import pickle
import re
import sys
import time
from contextlib import nullcontext
from email.utils import formatdate

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import cellpipes
from tests.formats.files import (
    ZARR,
    assert_reads,
    counts,
    raises_changed,
    write_hdf5,
    write_zarr,
)

VALUES = counts()
pytestmark = pytest.mark.usefixtures("loopback_only", "short_pauses")


def test_local_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = write_hdf5(tmp_path / "a b", VALUES)
    for text in ("~/a b", "a b", "./a b/", path, path.as_uri()):
        assert list(cellpipes.open(text, source="file").categories["file"]) == [str(path)]


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
def test_files_as_anndata_writes_them(tmp_path, publish, name):
    adata = ad.AnnData(sp.csr_matrix(VALUES), obs={"n": np.arange(61)})
    (adata.write_zarr if name == "x.zarr" else adata.write_h5ad)(tmp_path / name)
    cells = pickle.loads(pickle.dumps(cellpipes.open(publish(tmp_path / name))))
    assert cells.obs["n"].tolist() == list(range(61))
    assert_reads(cells, VALUES)


def test_zarr_on_a_server_that_lists_nothing(tmp_path, web):
    web.lists_folders = False
    assert_reads(cellpipes.open(web.url(write_zarr(tmp_path / "x", VALUES))), VALUES)


def test_only_what_is_asked_for_is_fetched_in_few_requests(tmp_path, web):
    values = counts((2000, 1000))
    path = write_hdf5(tmp_path / "x", values, "dense", chunks=None)
    cells = cellpipes.open(web.url(path) + "?signature=abc")
    web.requests.clear()
    sent_to_open = web.bytes_sent
    assert_reads(cells, values, [*range(100, 140, 2), *range(1500, 1540)])
    assert len(web.requests) == 2
    assert web.bytes_sent - sent_to_open < path.stat().st_size / 8


@pytest.mark.parametrize("fault", ["drop", "cut", "short", 503, 429])
@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_passing_faults_are_retried(tmp_path, web, fault, write):
    url = web.url(write(tmp_path / "x", VALUES[:15]))
    web.faults = iter([fault, None, None, fault])
    cells = cellpipes.open(url)
    web.faults = iter([fault] * 3)
    assert_reads(cells, VALUES[:15])
    assert next(web.faults, None) is None


@pytest.mark.parametrize(
    ("fault", "error"), [("cut", ConnectionError), (500, ConnectionError), (403, PermissionError)]
)
def test_lasting_faults_end_in_an_error(tmp_path, web, fault, error):
    url = web.url(write_hdf5(tmp_path / "x", VALUES))
    cells = cellpipes.open(url)
    web.faults, web.requests = itertools.repeat(fault), []
    with pytest.raises(error, match=url):
        cells.fetch(np.array([3]))
    assert len(web.requests) <= (1 if fault == 403 else 30)


def test_server_that_ignores_ranges(tmp_path, web):
    web.serves_ranges = False
    sharded = write_zarr(tmp_path / "z", VALUES, **ZARR["v3-sharded-blosc"])
    for path in (write_hdf5(tmp_path / "x", VALUES), sharded):
        assert_reads(cellpipes.open(web.url(path)), VALUES)


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_replaced_on_a_web_server(tmp_path, web, write):
    cells = cellpipes.open(web.url(write(tmp_path / "x", VALUES)))
    write(tmp_path / "x", VALUES * 2)
    with raises_changed("replaced"):
        cells.fetch(np.array([3]))


def rewrite_values(path):
    """Leave the metadata alone, as zarr does."""
    array = zarr.open_array(path / "X/data", mode="r+")
    array[:] = array[:] * 2


@pytest.mark.parametrize("shards", [None, 3])
def test_a_zarr_chunk_that_is_rewritten_between_reads(tmp_path, web, shards):
    path = write_zarr(tmp_path / "x", VALUES, shards=shards)
    cells = cellpipes.open(web.url(path))
    assert_reads(cells, VALUES)
    rewrite_values(path)
    with raises_changed("X/data/c/.* was replaced"):
        cells.fetch(np.arange(len(VALUES)))
    assert_reads(cellpipes.open(web.url(path)), VALUES * 2)


def test_a_dense_zarr_chunk_that_is_deleted_between_reads(tmp_path, web):
    path = write_zarr(tmp_path / "x", VALUES, "dense")
    cells = cellpipes.open(web.url(path))
    assert_reads(cells, VALUES)
    (path / "X/c/1/1").unlink()
    with raises_changed("X/c/1/1.* was deleted"):
        cells.fetch(np.arange(len(VALUES)))


@pytest.mark.parametrize(
    ("age", "cached_for", "is_rewritten"), [(30, 0, True), (0, 0, True), (600, 0, False), (30, 570, False)]
)
def test_a_zarr_chunk_that_is_rewritten_before_its_first_read(
    tmp_path, web, monkeypatch, age, cached_for, is_rewritten
):
    path, now = write_zarr(tmp_path / "x", VALUES, "dense"), time.time()
    cells = pickle.loads(pickle.dumps(cellpipes.open(web.url(path))))
    monkeypatch.setattr(time, "time", lambda: now + 600)
    headers = {"Last-Modified": formatdate(now + 600 - age, usegmt=True), "Age": cached_for}
    chunk = (path / "X/c/1/1").read_bytes()
    web.intercept = lambda request: (200, headers, chunk) if request.path.endswith("X/c/1/1") else None
    with raises_changed("X/c/1/1.* was replaced") if is_rewritten else nullcontext():
        assert_reads(cells, VALUES)


@pytest.mark.parametrize("ahead", [None, 300, 599], ids=["dated by the request", "300 s", "599 s"])
def test_wrong_dates_are_not_taken_for_a_rewrite(tmp_path, web, monkeypatch, ahead):
    """The clock of the server's disk is `ahead`, and the store was written just before it was opened."""
    path, now = write_zarr(tmp_path / "x", VALUES, "dense"), time.time()

    def dated(request):
        if (file := tmp_path / request.path[1:]).is_file():
            written = time.time() if ahead is None else now + ahead + 60 * file.name.endswith("json")
            return 200, {"ETag": '"1"', "Last-Modified": formatdate(written, usegmt=True)}, file.read_bytes()
        return None

    web.intercept = dated
    cells = cellpipes.open(web.url(path))
    monkeypatch.setattr(time, "time", lambda: now + 600)
    assert_reads(cells, VALUES)
    assert len(cells.obs) == len(VALUES)


@pytest.mark.slow
def test_a_zarr_chunk_that_is_rewritten_in_a_bucket(tmp_path, s3):
    path = write_zarr(tmp_path / "x", VALUES, shards=3)
    url = s3.upload(path)
    cells = cellpipes.open(url)
    assert_reads(cells, VALUES)
    rewrite_values(path)
    s3.upload(path / "X/data/c", f"{url}/X/data/c")
    with raises_changed("X/data/c/.* was replaced"):
        cells.fetch(np.arange(len(VALUES)))


def write_dense(path, values):
    return write_hdf5(path, values, "dense", chunks=None)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_replaced_on_a_server_that_shows_no_versions(tmp_path, web, serves_ranges):
    web.sends_tags, web.serves_ranges = False, serves_ranges
    path = write_dense(tmp_path / "x", VALUES)
    cells, size = cellpipes.open(web.url(path)), path.stat().st_size
    assert_reads(pickle.loads(pickle.dumps(cells)), VALUES)
    assert_reads(cells.cache(tmp_path / "cache"), VALUES)
    assert write_dense(path, VALUES[::-1]).stat().st_size == size
    assert_reads(cells, VALUES)  # This process still has its download, which a new worker has not.
    with raises_changed("replaced"):
        pickle.loads(pickle.dumps(cells)).fetch(np.array([3]))
    assert_reads(cellpipes.open(web.url(path)).cache(tmp_path / "cache"), VALUES[::-1])


def test_a_download_makes_room_and_is_checked_when_it_is_fetched_again(tmp_path, web, monkeypatch):
    web.sends_tags = False
    paths = [write_dense(tmp_path / name, VALUES) for name in "ab"]
    monkeypatch.setattr("cellpipes._runtime.kept.BUDGET", paths[0].stat().st_size * 3 // 2)
    first, second = (cellpipes.open(web.url(path)) for path in paths)
    web.requests.clear()
    assert_reads(second, VALUES)
    assert not any(wanted != "bytes=0-0" for _, wanted in web.requests)
    write_dense(paths[0], VALUES[::-1])
    with raises_changed("replaced"):
        first.fetch(np.array([3]))


def test_what_cannot_be_checked_without_versions_is_refused(tmp_path, web, monkeypatch):
    urls = [web.url(write(tmp_path / write.__name__, VALUES)) for write in (write_dense, write_zarr)]
    opened = cellpipes.open(urls[0])
    web.sends_tags = False
    refused = "neither ETag nor Last-Modified.*Download it"
    with pytest.raises(OSError, match=refused):
        opened.fetch(np.array([3]))
    with pytest.raises(OSError, match=refused):
        cellpipes.open(urls[1])
    monkeypatch.setattr("cellpipes._io.remote.web.WHOLE_LIMIT", 1000)
    with pytest.raises(OSError, match=refused):
        cellpipes.open(urls[0])


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_replaced_in_a_bucket(tmp_path, s3, write):
    url = s3.upload(write(tmp_path / "x", VALUES[:9]))
    cells = cellpipes.open(url)
    s3.upload(write(tmp_path / "x", VALUES[:10] * 2), url)
    with raises_changed("replaced"):
        cells.fetch(np.array([3]))


@pytest.mark.slow
def test_each_read_of_a_bucket_is_one_request(tmp_path, s3):
    values, folder = counts((50, 1000)), tmp_path / "plates"
    folder.mkdir()
    for name in "ab":
        write_dense(folder / f"{name}.h5ad", values)
    url, store = s3.upload(folder), s3.upload(write_zarr(tmp_path / "x", VALUES))
    s3.proxy.heads.clear()
    cells = cellpipes.open(f"{url}/*.h5ad", storage_options={"requester_pays": True})
    assert not any(re.match(rb"HEAD \S*/[ab]\.h5ad", head) for head in s3.proxy.heads)
    s3.proxy.heads.clear()
    assert_reads(cells, np.vstack([values, values]), [53])
    (head,) = s3.proxy.heads
    assert b"x-amz-request-payer: requester" in head.lower()
    cells = cellpipes.open(store)
    s3.proxy.heads.clear()
    assert_reads(cells, VALUES)
    assert not any(re.match(rb"HEAD \S*[0-9] ", head) for head in s3.proxy.heads)


@pytest.mark.parametrize("is_same_host", [True, False])
def test_a_password_follows_a_redirect_only_to_the_same_host(tmp_path, web, other_web, is_same_host):
    path, target = write_hdf5(tmp_path / "v2.h5ad", VALUES), web if is_same_host else other_web

    def answer(request):
        if request.headers["Authorization"] != "Basic " + base64.b64encode(b"ann:p@ss word").decode():
            return (401,)
        return (302, {"Location": target.url(path)}) if request.path == "/latest" else None

    web.intercept = answer
    assert_reads(cellpipes.open(web.url(tmp_path / "latest").replace("://", "://ann:p%40ss%20word@")), VALUES)
    assert {headers["Authorization"] for headers in other_web.headers} == (set() if is_same_host else {None})


@pytest.mark.slow
def test_dropped_connections_to_a_bucket(tmp_path, s3):
    values = counts((100, 1000))
    cells = cellpipes.open(s3.upload(write_hdf5(tmp_path / "x", values, chunks=None)))
    s3.proxy.drops = 3
    assert_reads(cells, values)
    assert s3.proxy.drops == 0


@pytest.mark.slow
def test_a_bucket_that_is_down_for_two_minutes(tmp_path, s3, short_pauses, monkeypatch):
    # The driver's own attempts would really wait.
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    options = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    cells = cellpipes.open(
        s3.upload(write_hdf5(tmp_path / "x", VALUES, "dense", chunks=None)), storage_options=options
    )
    s3.proxy.is_down = lambda: sum(short_pauses) < 120
    try:
        assert_reads(cells, VALUES, [3])
    finally:
        s3.proxy.is_down = lambda: False
    assert 120 <= sum(short_pauses) < 135


def test_missing_fsspec(tmp_path, web, monkeypatch):
    url = web.url(write_hdf5(tmp_path / "x", VALUES))
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=f"{re.escape(url)}.*`remote` extra"):
        cellpipes.open(url)
