"""`hf://`, against a loopback server that answers as the Hugging Face Hub does."""

import json
import re
import traceback
from collections import Counter
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import numpy as np
import pytest

import cellpipes
from tests.formats.files import assert_reads, counts, write_hdf5, write_zarr

hub_constants = pytest.importorskip("huggingface_hub.constants")

VALUES = counts()
TOKEN = "hf_dummy_token"
REPOSITORY = "hf://datasets/lab/atlas"
pytestmark = pytest.mark.usefixtures("loopback_only", "short_pauses")


@pytest.fixture(autouse=True)
def default_hub(closed_port, monkeypatch):
    """Lead the library's own default to a closed port."""
    default = f"http://127.0.0.1:{closed_port}"
    # The template was made from the endpoint when the library was imported.
    template = hub_constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub_constants.ENDPOINT, default)
    monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Before version 1, this module has a copy.
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(hub_constants, "ENDPOINT", default)
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def options(tmp_path, web, other_web):
    """`web` is the Hub, with `tmp_path` as a private repository. It redirects to `other_web` for files."""

    def answer(request):
        path = unquote(request.path.partition("?")[0])
        found = re.fullmatch(r"(?:/api)?/datasets/lab/atlas(?:/(tree|resolve|revision)/main/?(.*))?", path)
        if not found or request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}
        if found[1] in (None, "revision"):
            return 200, {}, json.dumps({"id": "lab/atlas"}).encode()
        target = tmp_path / found[2]
        if found[1] == "resolve" and target.is_file():
            if target.name.startswith("small"):  # The Hub serves such files itself.
                request.path = f"/{found[2]}"
                return None
            signed = f"range={request.headers.get('Range', '')}&hour={other_web.hour}"
            return 302, {"Location": f"{other_web.url(target)}?{signed}&signature={quote('a/b', safe='')}"}
        if found[1] == "tree" and target.is_dir():
            return 200, {}, json.dumps(list(map(entry, target.iterdir()))).encode()
        return 404, {"X-Error-Code": "EntryNotFound"}

    def entry(path):
        kind, name = "file" if path.is_file() else "directory", str(path.relative_to(tmp_path))
        return {"type": kind, "path": name, "oid": "0", "size": path.stat().st_size}

    def check_link(request):
        """A link serves only the range that it was signed for, if any, and only within its hour."""
        signed = dict(parse_qsl(urlsplit(request.path).query))
        is_for_it = signed.get("range") in (None, request.headers["Range"])
        return None if is_for_it and int(signed["hour"]) == other_web.hour else (403,)

    web.intercept, other_web.intercept, other_web.hour = answer, check_link, 0
    return {"endpoint": f"http://127.0.0.1:{web.server_port}", "token": TOKEN}


def test_a_glob_in_a_repository(tmp_path, web, other_web, options):
    (tmp_path / "data").mkdir()
    write_hdf5(tmp_path / "data/plate 10.h5ad", VALUES * 2)
    assert_reads(cellpipes.open(f"{REPOSITORY}/data/*", storage_options=options), VALUES * 2)
    write_zarr(tmp_path / "data/plate 9.zarr", VALUES)
    cells = cellpipes.open(f"{REPOSITORY}@main/data/*", storage_options=options)
    assert_reads(cells, np.vstack([VALUES, VALUES * 2]))
    assert all(asked.endswith("&signature=a%2Fb") for asked, _ in other_web.requests)
    assert {headers["Authorization"] for headers in other_web.headers} == {None}


def test_reads_leave_the_hub_alone_and_fetch_only_their_rows(tmp_path, web, other_web, options):
    values = counts((500, 1000))
    write_hdf5(tmp_path / "a.h5ad", values, "dense", chunks=None)
    cells = cellpipes.open(f"{REPOSITORY}/a.h5ad", storage_options=options)
    web.requests, other_web.bytes_sent = [], 0
    assert_reads(cells, values, [5, 200, 400])
    assert (web.requests, other_web.bytes_sent) == ([], 3 * 4000)


def test_a_repository_in_the_layout_of_tahoe(tmp_path, options):
    atlases = pytest.importorskip("tests.parquet.atlases")
    values = atlases.counts(100)
    atlases.write_tahoe(tmp_path, values)
    cells = cellpipes.open(REPOSITORY, obs="plate", storage_options=options)
    assert len(set(atlases.check_batches(cells.shuffle(seed=0).batch(32).densify(), values))) == 100
    assert cells.obs["plate"].iloc[-1] == "plate4"


def resolved(hub):
    """Return how often each file's link was asked for since the last call."""
    asked, hub.requests = hub.requests, []
    return Counter(path.rpartition("/")[2] for path, _ in asked if "/resolve/" in path)


@pytest.mark.parametrize("pattern", ["", "/data/*.parquet"])
def test_an_atlas_costs_one_resolve_for_each_file_and_hour(tmp_path, web, other_web, options, pattern):
    atlases = pytest.importorskip("tests.parquet.atlases")
    values = atlases.counts(100)
    atlases.write_tahoe(tmp_path, values)
    once = Counter(path.name for path in (tmp_path / "data").iterdir())
    cells = cellpipes.open(REPOSITORY + pattern, obs="plate", storage_options=options)
    at_open = resolved(web)
    assert {name: at_open[name] for name in once} == once
    assert at_open["gene_metadata.parquet"] == 1
    # Its size, and then its footer and its rows.
    assert sum("gene_metadata" in path for path, _ in other_web.requests) <= 4
    for hour, expected in enumerate([Counter(), once]):
        other_web.hour = hour
        assert len(set(atlases.check_batches(cells.shuffle(seed=0).batch(32).densify(), values))) == 100
        assert resolved(web) == expected


def test_many_ranges_renew_an_expired_link_once(tmp_path, web, other_web, options):
    values = counts((300, 1000))
    write_hdf5(tmp_path / "a.h5ad", values, "dense", chunks=None)
    cells = cellpipes.open(f"{REPOSITORY}/a.h5ad", storage_options=options)
    other_web.hour, web.requests = 1, []
    assert_reads(cells, values, range(0, 300, 30))
    assert resolved(web) == {"a.h5ad": 1}


def test_a_file_that_the_hub_serves_itself_is_read_by_ranges(tmp_path, web, options):
    values = counts((300, 1000))
    write_hdf5(tmp_path / "small.h5ad", values, "dense", chunks=None)
    cells = cellpipes.open(f"{REPOSITORY}/small.h5ad", storage_options=options)
    web.requests = []
    assert_reads(cells, values, [7])
    assert len(web.requests) == 1
    assert web.requests[0][1] is not None


def test_the_rate_limit_is_waited_out(tmp_path, web, options, short_pauses, caplog):
    write_hdf5(tmp_path / "a.h5ad", VALUES)
    answer, windows = web.intercept, [240, 300]

    def limit(request):
        if windows and "/resolve/" in request.path:
            return 429, {"RateLimit": f'"resolvers";r=0;t={windows.pop(0)}'}
        return answer(request)

    web.intercept = limit
    assert_reads(cellpipes.open(f"{REPOSITORY}/a.h5ad", storage_options=options), VALUES)
    assert short_pauses[:2] == [240, 300]
    assert "keeps trying" in caplog.text


def test_a_cache_folder_is_reused_by_the_etag_alone(tmp_path, other_web, options):
    values = counts((100, 1000))
    for changes, expected in [(True, values), (False, values), (True, values[::-1])]:
        if changes:
            write_hdf5(tmp_path / "a.h5ad", expected, "dense", chunks=None)
        cells = cellpipes.open(f"{REPOSITORY}/a.h5ad", storage_options=options)
        other_web.bytes_sent = 0
        assert_reads(cells.cache(tmp_path / "cache"), expected)
        assert (other_web.bytes_sent >= values.nbytes) == changes


def test_what_is_missing_or_private(options):
    with pytest.raises(FileNotFoundError, match=f"{REPOSITORY}/a.h5ad"):
        cellpipes.open(f"{REPOSITORY}/a.h5ad", storage_options=options)
    wrong = "hf_another_token"
    with pytest.raises(PermissionError, match=f"{REPOSITORY}/a.h5ad.*HF_TOKEN") as caught:
        cellpipes.open(f"{REPOSITORY}/a.h5ad", storage_options=options | {"token": wrong})
    assert wrong not in "".join(traceback.format_exception(caught.value))
