"""Loopback servers for tests of remote data."""

import logging
import os
import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import pytest


@contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class _Files(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def translate_path(self, path):
        """A proxy is asked for whole URLs. This one serves them from its own folder."""
        return super().translate_path(re.sub(r"^http://[^/]*", "", path))

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        self.server.requests.append((f"CONNECT {self.path}", None))
        self._answer(403)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Range")))
        self.server.headers.append(self.headers)
        if answer := self.server.intercept(self):
            return self._answer(*answer)
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().do_GET() if self.server.lists_folders else self.send_error(404)
        fault = self.server.next_fault()
        if fault == "drop":
            self.close_connection = True
            return None
        if isinstance(fault, int):
            return self.send_error(fault)
        size = path.stat().st_size
        start, stop = 0, size
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.serves_ranges:
            first, last = wanted.groups()
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            if start >= size:
                return self.send_error(416)
            stop -= (stop - start) // 2 * (fault == "short")
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(stop - start))
        if self.server.sends_tags:
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        with path.open("rb") as file:
            file.seek(start)
            body = file.read((stop - start) // (2 if fault == "cut" else 1))
        self.server.bytes_sent += len(body)
        self.close_connection = fault == "cut"
        return self.wfile.write(body)


class WebServer(ThreadingHTTPServer):
    """Serves a folder. Each entry of `faults` spoils one answer: "drop", "cut", "short" or a status.

    `intercept(request)` may give an answer of its own: a status, and then any headers and body. It may
    instead change the request's `path`.
    """

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Files, directory=folder))
        self.folder = Path(folder)
        self.serves_ranges = self.lists_folders = self.sends_tags = True
        self.faults = iter(())
        self.intercept = lambda request: None
        self.requests, self.headers = [], []
        self.bytes_sent = 0

    def next_fault(self):
        return next(self.faults, None)

    def handle_error(self, *_):
        """Clients hang up on answers that they do not need."""

    def url(self, path):
        return f"http://127.0.0.1:{self.server_port}/{quote(str(Path(path).relative_to(self.folder)))}"


def web_server(folder):
    return _serving(WebServer(folder))


@pytest.fixture
def web(tmp_path):
    """A web server for `tmp_path`."""
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def other_web(tmp_path):
    """A second one, to redirect to or to act as a proxy."""
    with web_server(tmp_path) as server:
        yield server


@contextmanager
def refusing_other_hosts():
    """Refuse to look up or to reach any other host, directly or by the environment's proxy."""

    def require_loopback(host):
        if host not in ("127.0.0.1", "localhost", "::1"):
            raise ValueError(f"A test may not reach {host}.")

    def look_up(host, *arguments, **options):
        require_loopback(host)
        return getaddrinfo(host, *arguments, **options)

    def reach(self, address):
        if self.family != socket.AF_UNIX:
            require_loopback(address[0])
        return connect(self, address)

    getaddrinfo, connect = socket.getaddrinfo, socket.socket.connect
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", look_up)
        patch.setattr(socket.socket, "connect", reach)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.fixture
def loopback_only():
    with refusing_other_hosts():
        yield


@pytest.fixture
def closed_port():
    """A loopback port that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as target, suppress(OSError):
            threading.Thread(target=self._forward, args=(target,), daemon=True).start()
            while piece := target.recv(1 << 16):
                if len(piece) > 2048 and self.server.drops > 0:
                    self.server.drops -= 1
                    self.request.sendall(piece[: len(piece) // 2])
                    break
                self.request.sendall(piece)
            self.request.shutdown(socket.SHUT_RDWR)

    def _forward(self, target):
        with suppress(OSError):
            while (piece := self.request.recv(1 << 16)) and not self.server.is_down():
                self.server.heads += re.findall(rb"(?s)^(?:GET|HEAD) .*?\r\n\r\n", piece)
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)


class DroppingProxy(socketserver.ThreadingTCPServer):
    """Relays to a loopback port, and hangs up in the middle of the next `drops` large answers."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = target
        self.drops = 0
        self.is_down = lambda: False
        # The first line and the headers of each request.
        self.heads = []


class Bucket:
    def __init__(self, client, proxy):
        self.client = client
        self.proxy = proxy
        self.endpoint = f"http://127.0.0.1:{proxy.server_address[1]}"
        client.create_bucket(Bucket="cells")

    def upload(self, path, url=None, **options):
        """Copy a file or a folder to `url`, or to a new place, and give its URL."""
        path = Path(path)
        key = url.removeprefix("s3://cells/") if url else f"{uuid4().hex}/{path.name}"
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                self.client.put_object(
                    Bucket="cells", Key=str(key / file.relative_to(path)), Body=file.read_bytes(), **options
                )
        return f"s3://cells/{key}"


@contextmanager
def s3_bucket():
    """A bucket on moto's server. The environment leads clients there, through its proxy, with dummy keys."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    with pytest.MonkeyPatch.context() as patch, _serving(DroppingProxy(port)) as proxy:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield Bucket(boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}"), proxy)
    server.stop()
