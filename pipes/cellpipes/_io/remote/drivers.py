"""fsspec's filesystems and our web client: one driver for each process, protocol and set of options.

fsspec's own cache makes one for each thread, each with its own connections, and goes on using one whose
credentials have since been set or changed.

The Hugging Face Hub's filesystem only lists files, which are then read as from any web server. Its own reads
would fetch 5 MB for each range, ask the rate-limited Hub each time where the file is, and miss a new commit.
"""

import os
import threading
from typing import Any, TypeAlias

from cellpipes._io import urls
from cellpipes._io.remote.retries import without_secrets
from cellpipes._io.remote.web import WebClient
from cellpipes._io.urls import StorageOptions

# An fsspec filesystem, or a `WebClient` for a web URL.
Driver: TypeAlias = Any

S3, GOOGLE = ("s3", "s3a"), ("gs", "gcs")
# As many as aiohttp allows. botocore's default of 10 would make the other requests wait.
_S3_CONNECTIONS = 100
# How the names of the providers' environment variables begin, and how those of proxies end.
_PROVIDERS = ("AWS_", "AZURE_", "GOOGLE_", "HF_", "STORAGE_")
_PROXIES = ("_proxy", "_PROXY")

# By process: connections do not survive a fork. The parent's stay here, as closing them would disturb it.
_drivers: dict[tuple[int, str, str], Driver] = {}
_locks: dict[int, threading.Lock] = {}
# No longer handed out. Other threads may still have requests under way on them.
_discarded: list[Driver] = []


def driver_for(url: str, options: StorageOptions) -> Driver:
    name, protocol = urls.shown(url), urls.protocol_of(url)
    try:
        import fsspec

        names = [each for each in list(os.environ) if each.startswith(_PROVIDERS) or each.endswith(_PROXIES)]
        settings = repr((dict(options), fsspec.config.conf, [(each, os.environ[each]) for each in names]))
        key = os.getpid(), protocol, settings
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _drivers:
                _drivers[key] = _make(protocol, dict(options))
            return _drivers[key]
    except ImportError as error:
        raise ImportError(
            f"Reading {name} needs fsspec and its driver for {protocol}://. Install the `remote` extra: "
            f"run `pip install '.[remote]'` in the cellpipes folder. ({error})"
        ) from error
    except Exception as error:  # Drivers check their options and credentials, each with errors of its own.
        failure = without_secrets(error, url, options)
    raise ValueError(f"Cannot read {name}: {failure}") from failure


def _make(protocol: str, options: dict[str, Any]) -> Driver:
    import fsspec

    configured = fsspec.config.conf
    if protocol in ("http", "https"):
        return WebClient(configured.get("http", {}) | configured.get("https", {}) | options)
    options |= {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol in GOOGLE:
        # Not gcsfs's default class, which asks a bucket's type over gRPC. That aborts a forked worker.
        from gcsfs.core import GCSFileSystem

        given = configured.get("gs", {}) | configured.get("gcs", {}) | options
        # Or gcsfs would ignore `https_proxy`.
        options["session_kwargs"] = {"trust_env": True} | (given.get("session_kwargs") or {})
        return GCSFileSystem(**options)
    if protocol in S3:
        given = configured.get("s3", {}) | configured.get("s3a", {}) | options
        options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS} | (
            given.get("config_kwargs") or {}
        )
    return fsspec.filesystem(protocol, **options)


def discard_driver(driver: Driver) -> None:
    """Have a new one made next time. This one remembers that it has no access, even once the user logs in."""
    for key, each in list(_drivers.items()):
        if each is driver and _drivers.pop(key, None):
            _discarded.append(driver)


def is_hub(url: str) -> bool:
    return url.startswith("hf://")


def list_hub_folder(hub: Driver, url: str) -> dict[str, bool]:
    """Return the names in a folder, and whether each is a folder."""
    _check_repository(hub, url)
    itself = hub.resolve_path(url).unresolve()
    return {
        entry["name"].rpartition("/")[2]: entry["type"] == "directory"
        for entry in hub.ls(url, detail=True, refresh=True)
        if entry["name"] != itself
    }


def resolve_hub_url(hub: Driver, url: str) -> tuple[WebClient, str]:
    """Return a client that sends the user's token, and the address that a file is downloaded from."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    _check_repository(hub, url)
    path = hub.resolve_path(url)
    if hasattr(path, "repo_id"):  # For these, `hub.url` would list the file's whole folder.
        where = {"repo_type": path.repo_type, "revision": path.revision, "endpoint": hub.endpoint}
        address = hf_hub_url(path.repo_id, path.path_in_repo, **where)
    else:
        address = hub.url(url)
    return driver_for(address, StorageOptions({"headers": build_hf_headers(token=hub.token)})), address


def _check_repository(hub: Driver, url: str) -> None:
    """Raise if it is missing or private, which the Hub does not tell apart. Only a first call asks."""
    try:
        hub.resolve_path(url)
    except FileNotFoundError as error:
        discard_driver(hub)
        raise PermissionError(
            f"The Hub shows no such repository or revision as that of {url}. If it is private, set HF_TOKEN, "
            'or pass storage_options={"token": ...}.'
        ) from error
