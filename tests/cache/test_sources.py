"""A cache folder is never stale, never seals a loss, and never deletes the file of another source."""

import hashlib
import json
import os

import numpy as np
import pandas as pd
import pytest
import zarr

import cellpipes
from cellpipes._cache import folder as files
from cellpipes._cache.build import Build
from cellpipes._packed.codec import PACKING_VERSION
from tests.cache.samples import dense
from tests.formats import servers
from tests.formats.files import counts, write_hdf5, write_zarr
from tests.formats.servers import web

__all__ = ["web"]
VALUES = counts() + 1


@pytest.fixture(params=["versions", "no versions"])
def has_versions(request, monkeypatch):
    """Make the web server's ETags weak, or not. A weak one does not promise the same bytes."""
    send = servers._Files.send_header

    def send_header(handler, name, value):
        send(handler, name, f"W/{value}" if name == "ETag" and request.param == "no versions" else value)

    monkeypatch.setattr(servers._Files, "send_header", send_header)
    return request.param == "versions"


def rewrite(path, member):
    """Double the values in place, and leave the metadata alone."""
    array = zarr.open_array(path / member, mode="r+")
    array[:] = array[:] * 2
    for file in (path / member / "c").rglob("*"):
        os.utime(file, ns=(1, 1))


@pytest.mark.parametrize(("encoding", "member"), [("csr", "X/data"), ("dense", "X")])
@pytest.mark.parametrize("shards", [None, 3])
@pytest.mark.sweep
def test_rewritten_remote_chunks_are_noticed(tmp_path, web, has_versions, encoding, member, shards):
    path, folder = write_zarr(tmp_path / "x", VALUES, encoding, shards=shards), tmp_path / "cache"
    in_memory = cellpipes.open(web.url(path)).cache()
    cellpipes.open(web.url(path)).cache(folder)
    cells = cellpipes.open(web.url(path))
    web.requests.clear()
    np.testing.assert_array_equal(dense(cells.cache(folder)), VALUES)
    assert len(list(folder.glob("*.packed"))) == 1
    assert has_versions == all(wanted == "bytes=0-0" for _, wanted in web.requests)
    rewrite(path, member)
    in_memory.cache(folder)  # Its older values must not pass for those that are stored now.
    np.testing.assert_array_equal(dense(cellpipes.open(web.url(path)).cache(folder)), VALUES * 2)


@pytest.mark.usefixtures("has_versions")
@pytest.mark.parametrize("starts", ["at once", "with the build"])
@pytest.mark.parametrize(("encoding", "key"), [("csr", "X/data/c/1"), ("dense", "X/c/1/1")])
@pytest.mark.parametrize("missing_chunks", ["error", "fill"])
@pytest.mark.sweep
def test_a_404_is_never_sealed_in(tmp_path, web, monkeypatch, starts, encoding, key, missing_chunks):
    url, folder = web.url(write_zarr(tmp_path / "x", VALUES, encoding)), tmp_path / "cache"
    write = Build.write

    def lose_the_chunk():
        web.intercept = lambda request: (404,) if request.path.endswith(key) else None

    with monkeypatch.context() as outage:
        outage.setattr(web, "intercept", web.intercept)
        if starts == "at once":
            lose_the_chunk()
        else:
            outage.setattr(Build, "write", lambda *arguments: lose_the_chunk() or write(*arguments))
        if starts == "at once" and (encoding == "dense" or missing_chunks == "fill"):
            cellpipes.open(url, missing_chunks=missing_chunks).cache(folder)
        else:
            with pytest.raises(OSError, match=r"missing chunk 1|has changed"):
                cellpipes.open(url, missing_chunks=missing_chunks).cache(folder)
    np.testing.assert_array_equal(dense(cellpipes.open(url).cache(folder)), VALUES)


@pytest.mark.usefixtures("has_versions")
def test_a_cache_with_filled_gaps_does_not_hide_them_from_a_later_run(tmp_path, web):
    path = write_zarr(tmp_path / "x", VALUES)
    (path / "X/data/c/1").unlink()
    cellpipes.open(web.url(path), missing_chunks="fill").cache(tmp_path / "cache")
    with pytest.raises(FileNotFoundError, match="missing chunk 1"):
        cellpipes.open(web.url(path)).cache(tmp_path / "cache")


def test_sources_that_share_a_name_keep_their_files(tmp_path):
    pytest.importorskip("pyarrow")
    caches = []
    for number, name in enumerate("ab"):
        table = pd.DataFrame({"genes": [[0, 2]], "spliced": [[5, number]], "unspliced": [[7, number]]})
        table.to_parquet(path := tmp_path / f"{name}.parquet")
        for values in ("spliced", "unspliced"):
            source = cellpipes.formats.Parquet(path, features="genes", values=values, var=list("ABC"))
            caches.append(cellpipes.open(source).cache(tmp_path / "cache"))
    assert [dense(each)[0].tolist() for each in caches] == [[5, 0, 0], [7, 0, 0], [5, 0, 1], [7, 0, 1]]


@pytest.mark.usefixtures("has_versions")
def test_files_at_one_url_that_differ_by_their_query_keep_their_files(tmp_path, web, monkeypatch):
    for scale in (1, 2):
        write_hdf5(tmp_path / str(scale), VALUES[: 30 * scale] * scale)
    monkeypatch.setattr(servers._Files, "translate_path", lambda _, path: str(tmp_path / path[-1]))
    caches = [
        cellpipes.open(f"{web.url(tmp_path / 'x')}?token={n}").cache(tmp_path / "cache") for n in (1, 2)
    ]
    for scale, cells in enumerate(caches, 1):
        np.testing.assert_array_equal(dense(cells), VALUES[: 30 * scale] * scale)


def test_a_file_of_an_earlier_release_is_neither_used_nor_removed(tmp_path, monkeypatch):
    path, folder, start = write_hdf5(tmp_path / "x", VALUES), tmp_path / "cache", files.Entry.__init__

    def with_the_earlier_key(entry, folder, matrix, rows, provenance):
        start(entry, folder, matrix, rows, provenance)
        described = [PACKING_VERSION, provenance, None, matrix.shape, matrix.dtype.str, matrix.is_sparse]
        entry._key = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]
        entry.path = folder / f"cellpipes-{entry._key}.packed"

    with monkeypatch.context() as earlier:
        earlier.setattr(files.Entry, "__init__", with_the_earlier_key)
        cellpipes.open(path).cache(folder)
    cellpipes.open(path).cache(folder)
    assert len(list(folder.glob("*.packed"))) == 2
