"""fsspec's filesystems, one for each process and protocol.

fsspec's own cache makes one for each thread, each with its own connections, and goes on using one whose
credentials have since been set or changed.
"""

import os
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# How the names of the providers' environment variables begin.
_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_")

# By process: connections do not survive a fork. The parent's stay here, as closing them would disturb it.
_filesystems: dict[tuple[int, str, str], "AbstractFileSystem"] = {}
_locks: dict[int, threading.Lock] = {}


def filesystem_for(url: str) -> "AbstractFileSystem":
    protocol = url.partition("://")[0]
    try:
        import fsspec

        variables = [(name, os.environ[name]) for name in list(os.environ) if name.startswith(_SETTINGS)]
        key = os.getpid(), protocol, repr((fsspec.config.conf, variables))
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _filesystems:
                _filesystems[key] = fsspec.filesystem(
                    protocol, skip_instance_cache=True, use_listings_cache=False
                )
            return _filesystems[key]
    except ImportError as error:
        raise ImportError(
            f"Reading {url} needs fsspec and its driver for {protocol}://. Install the `remote` extra: "
            f"run `pip install '.[remote]'` in the cellpipes folder. ({error})"
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {url}: {error}") from error


def _forget_the_parents_loop() -> None:
    """Spare a child from waiting for ever on a thread that the fork left behind. Newer fsspec does this."""
    module = sys.modules.get("fsspec.asyn")
    if module is not None and not hasattr(module, "reset_after_fork") and hasattr(module, "reset_lock"):
        module.reset_lock()


os.register_at_fork(after_in_child=_forget_the_parents_loop)
