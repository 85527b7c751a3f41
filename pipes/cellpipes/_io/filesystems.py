"""fsspec's filesystems and our web client: one driver for each process, protocol and set of options.

fsspec's own cache makes one for each thread, each with its own connections, and goes on using one whose
credentials have since been set or changed.
"""

import os
import threading
from typing import Any, TypeAlias

from cellpipes._io import urls, web
from cellpipes._io.failures import without_secrets
from cellpipes._io.options import StorageOptions

# An fsspec filesystem, or a `WebClient` for a web URL.
Driver: TypeAlias = Any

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
        return web.WebClient(configured.get("http", {}) | configured.get("https", {}) | options)
    if protocol in ("gs", "gcs"):  # Or gcsfs would ignore `https_proxy`.
        given = configured.get("gs", {}) | configured.get("gcs", {}) | options
        options["session_kwargs"] = {"trust_env": True} | (given.get("session_kwargs") or {})
    return fsspec.filesystem(protocol, **options | {"skip_instance_cache": True, "use_listings_cache": False})


def discard_driver(driver: Driver) -> None:
    """Have a new one made next time. This one remembers that it has no access, even once the user logs in."""
    for key, each in list(_drivers.items()):
        if each is driver and _drivers.pop(key, None):
            _discarded.append(driver)
