"""Proxies, outages, signed links and redirects."""

import itertools
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from email.utils import formatdate

import numpy as np
import pytest

import cellpipes
from tests.formats.files import assert_reads, counts, raises_changed, write_hdf5, write_zarr
from tests.formats.internals import forget_servers

VALUES = counts()
# Escapes that a client might decode, or spell in capitals, and characters that it might escape.
SIGNATURE = "?Credential=a%2Fb%2fc%7E%41%3D&Policy=x~y_z,a+b:c/d@e&Key=%2B%20"
SHOWN = r"\?Credential=\*\*\*\w+&Policy=x~y_z,a\+b:c/d@e&Key=\*\*\*\w+"
pytestmark = pytest.mark.usefixtures("loopback_only")


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "a.h5ad", VALUES, "dense", chunks=None)


def read_one(cells):
    """Make one request."""
    assert_reads(cells, VALUES, [3])


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_the_environments_proxy(path, web, other_web, monkeypatch, variable):
    monkeypatch.setenv(variable, f"user:p%40ss@127.0.0.1:{other_web.server_port}")
    url = web.url(path) + SIGNATURE
    assert_reads(cellpipes.open(url), VALUES)
    assert not web.requests
    assert {asked for asked, _ in other_web.requests} == {url}
    assert other_web.headers[0]["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"

    other_web.requests.clear()
    monkeypatch.setenv("no_proxy", "localhost, 127.0.0.1")
    assert_reads(cellpipes.open(url), VALUES)
    assert not other_web.requests


@pytest.mark.usefixtures("short_pauses")
def test_https_asks_its_proxy_for_a_tunnel(other_web, closed_port, monkeypatch):
    password = "open-sesame"
    monkeypatch.setenv("https_proxy", f"http://user:{password}@127.0.0.1:{other_web.server_port}")
    with pytest.raises(OSError, match="403") as caught:
        cellpipes.open(f"https://127.0.0.1:{closed_port}/a.h5ad")
    assert other_web.requests == [(f"CONNECT 127.0.0.1:{closed_port}", None)]
    assert password not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("fault", ["drop", 502])
def test_an_outage_of_two_minutes(path, web, short_pauses, caplog, fault):
    cells = cellpipes.open(web.url(path))
    web.faults = iter(lambda: fault if sum(short_pauses) < 120 else None, None)
    read_one(cells)
    assert 120 <= sum(short_pauses) < 135
    assert len(short_pauses) < 20
    assert caplog.text.count("is busy or down") == 1


def test_a_new_worker_waits_for_an_outage_too(path, web, short_pauses):
    cells = pickle.loads(pickle.dumps(cellpipes.open(web.url(path))))
    forget_servers()
    web.faults = iter(lambda: 503 if sum(short_pauses) < 120 else None, None)
    read_one(cells)


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_a_lasting_outage_is_waited_for_once(tmp_path, web, short_pauses, write):
    url = web.url(write(tmp_path / "x", VALUES, "dense", chunks=VALUES.shape))
    cells = cellpipes.open(url)
    web.faults = itertools.repeat(503)
    with cells.batch(64).loader() as loader, pytest.raises(ConnectionError, match=f"{url}.*503"):
        list(loader)
    assert 180 <= sum(short_pauses) < 240
    web.faults = iter(())
    read_one(cells)


def test_a_server_that_has_never_answered_fails_soon(path, web, closed_port, short_pauses):
    web.faults = itertools.repeat(503)  # As a proxy answers for a host that does not exist.
    for url in (f"http://127.0.0.1:{closed_port}/a.h5ad", web.url(path)):
        short_pauses.clear()
        with pytest.raises(ConnectionError, match=url):
            cellpipes.open(url)
        assert 0 < sum(short_pauses) < 5


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_even_on_a_first_request(path, web, short_pauses, status, as_date):
    answers = iter(
        [(status, {"Retry-After": formatdate(time.time() + 90, usegmt=True) if as_date else "90"})]
    )
    web.intercept = lambda request: next(answers, None)
    assert_reads(cellpipes.open(web.url(path)), VALUES)
    assert 80 < short_pauses[0] <= 90
    # No time has really passed, so the requests that follow are held back as well.
    assert len(short_pauses) == len(web.requests) - 1


def test_a_pause_of_hours_is_an_error(path, web, short_pauses):
    web.intercept = lambda request: (503, {"Retry-After": "7200"})
    with pytest.raises(ConnectionError, match="pause of 7,200 s"):
        cellpipes.open(web.url(path))
    assert not short_pauses


def test_closing_a_loader_ends_its_wait(path, web):
    before, is_waiting = set(threading.enumerate()), threading.Event()
    loader = cellpipes.open(web.url(path)).batch(8).loader()
    web.intercept = lambda request: is_waiting.set() or (503, {"Retry-After": "500"})

    def interrupt():
        is_waiting.wait()
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), loader:
            list(loader)
    finally:
        signal.signal(signal.SIGINT, handler)
        forget_servers()
    assert not [each for each in set(threading.enumerate()) - before if each.name == "cellpipes"]


@pytest.mark.slow
def test_ctrl_c_ends_a_command_that_waits_for_a_zarr_store(tmp_path, web):
    url, is_waiting = web.url(write_zarr(tmp_path / "x", VALUES)), threading.Event()
    web.intercept = lambda request: (
        "/obs/" in request.path and (is_waiting.set() or (503, {"Retry-After": 500}))
    )
    start = "import signal; signal.signal(2, signal.default_int_handler); import cellpipes._cli"
    with subprocess.Popen(
        [sys.executable, "-c", f"{start}; cellpipes._cli.main()", "inspect", url], stderr=subprocess.PIPE
    ) as process:
        try:
            assert is_waiting.wait(200)
            process.send_signal(signal.SIGINT)
            assert b"Interrupted" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_a_signed_url_is_sent_as_given(tmp_path, web, write):
    url = web.url(write(tmp_path / "é b", VALUES)).replace("%C3%A9%20", "é ")
    assert_reads(cellpipes.open(url + SIGNATURE), VALUES)
    assert all(asked.startswith("/%C3%A9%20b") and asked.endswith(SIGNATURE) for asked, _ in web.requests)


@pytest.mark.parametrize("status", [400, 401, 403])
def test_an_expired_link_is_named_less_its_signature(path, web, status):
    url = web.url(path) + SIGNATURE
    cells = cellpipes.open(url)
    web.intercept = lambda request: (status,)
    for action in (lambda: read_one(cells), lambda: cellpipes.open(url)):
        with pytest.raises(OSError, match=f"^{web.url(path)}{SHOWN} answered {status}.*expired") as caught:
            action()
        printed = "".join(traceback.format_exception(caught.value, limit=0))
        assert "zarr.json" not in printed
        assert "a%2Fb" not in printed


class Signer:
    """Makes `front` redirect to links on `store` that work until `expire` is called."""

    def __init__(self, front, store, refusal=(403,)):
        self.number, self.name = 0, "a.h5ad"
        front.intercept = lambda request: (
            302,
            {"Location": store.url(store.folder / self.name) + self.query},
        )
        store.intercept = lambda request: None if request.path.endswith(self.query) else refusal

    @property
    def query(self):
        return f"{SIGNATURE}&n={self.number}"

    def expire(self):
        self.number += 1


@pytest.mark.parametrize("refusal", [(403,), (400,), (404,), (200, {"Content-Type": "text/html"}, b"Log in")])
def test_a_redirect_is_followed_once_and_again_when_it_expires(path, web, other_web, refusal):
    signer = Signer(web, other_web, refusal)
    cells = cellpipes.open(web.url(path))
    assert len(web.requests) <= 2
    web.requests.clear()
    for each in (cells, cells, pickle.loads(pickle.dumps(cells))):
        read_one(each)
    assert not web.requests
    signer.expire()
    for _ in range(3):
        read_one(cells)
    assert len(web.requests) == 1


def test_opening_again_finds_where_a_link_leads_now(path, web, other_web):
    signer = Signer(web, other_web)
    old = cellpipes.open(web.url(path))
    signer.name = write_hdf5(path.with_name("b.h5ad"), VALUES * 2).name
    assert_reads(cellpipes.open(web.url(path)), VALUES * 2)
    read_one(old)
    signer.expire()
    with raises_changed(f"{web.url(path)} has changed"):
        read_one(old)


def test_a_refusal_after_a_redirect_names_the_users_url_alone(path, web, other_web):
    Signer(web, other_web)
    other_web.intercept = lambda request: (403,)
    with pytest.raises(PermissionError, match=f"^{web.url(path)} answered 403") as caught:
        cellpipes.open(web.url(path))
    assert "Credential" not in "".join(traceback.format_exception(caught.value))


def test_a_redirect_loop(path, web):
    web.intercept = lambda request: (307, {"Location": "a.h5ad"})
    with pytest.raises(OSError, match="redirects more than 10 times"):
        cellpipes.open(web.url(path))


def test_a_login_page_is_not_taken_for_values(path, web):
    cells = cellpipes.open(web.url(path))
    web.intercept = lambda request: (200, {"Content-Type": "text/html"}, b" " * 50_000)
    with raises_changed("expired"):
        cells.fetch(np.array([3]))


@pytest.mark.parametrize("wrap", [dict, lambda options: {"client_kwargs": options}])
def test_credentials_do_not_follow_a_redirect_to_another_origin(path, web, other_web, wrap):
    Signer(web, other_web)
    own = dict.fromkeys(("authorization", "X-API-Key", "PRIVATE-TOKEN"), "sesame")
    options = wrap({"headers": own, "cookies": {"session": "sesame"}}) | {"params": {"key": "sesame"}}
    read_one(cellpipes.open(web.url(path), storage_options=options))
    assert {str(headers).count("sesame") for headers in web.headers} == {4}
    assert "sesame" not in str([*map(str, other_web.headers), other_web.requests])


def test_a_password_and_a_session_of_ones_own_stay_with_their_origin(path, web, other_web):
    import aiohttp

    async def get_client(**options):
        return aiohttp.ClientSession(headers={"X-API-Key": "sesame"}, **options)

    Signer(web, other_web)
    url = web.url(path).replace("//", "//me:sesame@")
    read_one(cellpipes.open(url, storage_options={"get_client": get_client}))
    assert all(headers["X-API-Key"] and headers["Authorization"] for headers in web.headers)
    assert {(each["X-API-Key"], each["Authorization"]) for each in other_web.headers} == {(None, None)}


def test_headers_follow_a_redirect_within_their_origin(path, web):
    web.intercept = lambda request: (302, {"Location": web.url(path)}) if request.path == "/latest" else None
    options = {"headers": {"X-API-Key": "sesame"}}
    read_one(cellpipes.open(web.url(path.with_name("latest")), storage_options=options))
    assert {headers["X-API-Key"] for headers in web.headers} == {"sesame"}


def test_a_password_follows_an_absolute_redirect_within_its_origin(path, web):
    web.intercept = lambda request: (302, {"Location": web.url(path)}) if request.path == "/latest" else None
    read_one(cellpipes.open(web.url(path.with_name("latest")).replace("//", "//me:p%40ss@")))
    assert {headers["Authorization"] for headers in web.headers} == {"Basic bWU6cEBzcw=="}


def test_fsspecs_own_options_and_configuration(path, web, monkeypatch):
    import fsspec

    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Lab": "ours"}})
    read_one(cellpipes.open(web.url(path), storage_options={"block_size": 0, "cache_type": "none"}))
    assert {headers["X-Lab"] for headers in web.headers} == {"ours"}
