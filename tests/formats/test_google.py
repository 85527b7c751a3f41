"""`gs://`, against a loopback server that answers as the JSON API of Google Cloud Storage does."""

import json
import sys
import threading
from collections import Counter
from contextlib import suppress
from unittest.mock import Mock
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from tests.formats.files import ZARR, assert_reads, counts, raises_changed, write_hdf5, write_zarr

pytest.importorskip("gcsfs")

VALUES = counts()
pytestmark = pytest.mark.usefixtures("loopback_only", "short_pauses")


class Google:
    """Makes a `WebServer`'s folder the bucket gs://atlas. `before(kind, name)` may give an answer."""

    def __init__(self, server):
        self.folder, self.asked, self.before = server.folder, [], lambda kind, name: None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        self.options = {"endpoint_url": endpoint, "token": "anon", "project": "dummy"}
        server.intercept = self._answer

    def open(self, name, **options):
        return cellpipes.open(f"gs://atlas/{name}", storage_options=self.options, **options)

    def _about(self, path):
        name, status = str(path.relative_to(self.folder)), path.stat()
        return {"name": name, "size": str(status.st_size), "generation": str(status.st_mtime_ns)}

    def _answer(self, request):
        url = urlsplit(request.path)
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/b/atlas/o")[2]).lstrip("/")
        kind = "read" if query.get("alt") == "media" else "describe" if name else "list"
        self.asked.append((kind, name))
        if answer := self.before(kind, name):
            return answer
        if kind == "list":
            folder, _, start = query.get("prefix", "").rpartition("/")
            found = [each for each in (self.folder / folder).glob("*") if each.name.startswith(start)]
            prefixes = [f"{each.relative_to(self.folder)}/" for each in found if each.is_dir()]
            items = [self._about(each) for each in found if each.is_file()]
            return 200, {}, json.dumps({"items": items, "prefixes": prefixes}).encode()
        if not (self.folder / name).is_file():
            return (404,)
        about = self._about(self.folder / name)
        if query.get("ifGenerationMatch") not in (None, about["generation"]):
            return (412,)
        request.path = f"/{quote(name)}"
        return None if kind == "read" else (200, {}, json.dumps(about).encode())


@pytest.fixture
def google(web, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{web.server_port}")
    # gRPC has sockets of its own, which the guard does not see. It also aborts a forked worker.
    channel = Mock(side_effect=RuntimeError("A test may not use gRPC."))
    with suppress(ImportError):
        for name in ("secure_channel", "insecure_channel"):
            monkeypatch.setattr(f"grpc.aio.{name}", channel)
    yield Google(web)
    channel.assert_not_called()


@pytest.mark.parametrize("name", ["a b.h5ad", "a.zarr"])
def test_reading_and_replacing(tmp_path, google, name):
    def write(values):
        if name == "a.zarr":
            return write_zarr(tmp_path / name, values, **ZARR["v3-sharded-blosc"])
        return write_hdf5(tmp_path / name, values)

    write(VALUES)
    cells = google.open("a*")
    assert_reads(cells, VALUES)
    write(VALUES * 2)
    with raises_changed("replaced"):
        cells.fetch(np.array([3]))
    assert_reads(google.open("a*"), VALUES * 2)


@pytest.mark.slow
def test_forked_workers(tmp_path, google):
    write_hdf5(tmp_path / "a.h5ad", VALUES)
    with google.open("a.h5ad").batch(20).densify().loader(2, start_method="fork") as loader:
        np.testing.assert_array_equal(np.vstack([batch["X"] for batch in loader]), VALUES)


@pytest.mark.parametrize("kinds", [["read"], ["read", "describe", "list"]])
def test_a_403_is_no_outage(tmp_path, google, short_pauses, kinds):
    write_hdf5(tmp_path / "a.h5ad", VALUES)
    refusal = 403, {}, json.dumps({"error": {"code": 403, "message": "No access to the object."}}).encode()
    google.before = lambda kind, _: refusal if kind in kinds else None
    with pytest.raises(PermissionError, match=r"(?s)gs://atlas/a.h5ad is denied.*No access.*requester_pays"):
        google.open("a.h5ad")
    assert not short_pauses


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ("is renamed", ImportError, "this version of gcsfs"),
        ("returns the body alone", ImportError, "this version of gcsfs"),
        ("drops the range", OSError, "other bytes of gs://atlas/a.h5ad"),
        ("drops the generation", OSError, "has changed since it was opened"),
    ],
)
def test_a_change_in_the_drivers_private_method_is_loud(
    tmp_path, google, monkeypatch, change, error, message
):
    from gcsfs.core import GCSFileSystem

    write_hdf5(tmp_path / "a.h5ad", VALUES, "dense", chunks=None)
    cells, call = google.open("a.h5ad"), GCSFileSystem._call

    async def changed_call(driver, *arguments, **options):
        if options.pop("ifGenerationMatch", None) is None:  # The driver's own call.
            return await call(driver, *arguments, **options)
        headers, body = await call(driver, *arguments, **({} if change == "drops the range" else options))
        if change == "drops the generation":
            headers = {"content-range": headers["Content-Range"], "x-goog-generation": "another"}
        return body if change == "returns the body alone" else (headers, body)

    monkeypatch.setattr(GCSFileSystem, "_call", None if change == "is renamed" else changed_call)
    with pytest.raises(error, match=message):
        cells.fetch(np.array([3]))


def write_samples(folder, n_files, layout):
    """Write files whose genes fill several of HDF5's heaps, and return them as anndata stacks them."""
    samples = []
    for number in range(3):
        var = pd.DataFrame(index=np.roll([f"gene {i}" for i in range(3000)], number // 2))
        obs = pd.DataFrame(
            {"kind": pd.Categorical([f"t{number}", "é"] * 4)}, [f"c{number}{i}" for i in range(8)]
        )
        samples.append(ad.AnnData(layout(counts((8, 3000)) * (number + 1)), obs, var))
        samples[-1].write_h5ad(folder / f"s{number}.h5ad", compression="gzip" if number else None)
    for number in range(3, n_files):
        (folder / f"s{number}.h5ad").hardlink_to(folder / f"s{number % 3}.h5ad")
    return [samples[number % 3][:, samples[0].var_names] for number in range(n_files)]


@pytest.mark.parametrize(("n_files", "layout"), [(5, sp.csr_matrix), (34, sp.csc_matrix)])
def test_a_list_is_opened_at_once_from_its_listing(tmp_path, google, n_files, layout):
    samples = write_samples(tmp_path, n_files, layout)
    # These two files are served only once both have been asked for.
    meeting = threading.Barrier(2, timeout=30)

    def meet(kind, name):
        if kind == "read" and name in ("s1.h5ad", "s4.h5ad") and google.asked.count((kind, name)) == 1:
            meeting.wait()

    google.before = meet
    cells = google.open("*.h5ad", obs="kind")
    assert not meeting.broken
    assert not [name for kind, name in google.asked if kind == "describe" and "*" not in name]
    assert max(Counter(google.asked).values()) <= 12
    assert cells.obs["kind"].tolist() == [kind for each in samples for kind in each.obs["kind"]]
    assert cells.obs.index.tolist() == [name for each in samples for name in each.obs_names]
    assert_reads(cells, np.vstack([each.X.toarray() for each in samples]))


def test_a_list_shows_its_progress_and_names_a_bad_file(tmp_path, google, monkeypatch, capsys):
    write_samples(tmp_path, 4, sp.csr_matrix)
    monkeypatch.setattr("cellpipes._io.many._QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    google.open("*.h5ad")
    assert "opening" in capsys.readouterr().err
    (tmp_path / "s2.h5ad").write_text("<html>")
    with pytest.raises(ValueError, match=r"s2\.h5ad is not in a known format"):
        google.open("*.h5ad")
