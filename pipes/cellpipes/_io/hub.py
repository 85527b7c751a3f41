"""Files on the Hugging Face Hub. Its fsspec filesystem lists them, and they are read as from any web server.

That filesystem's own reads would fetch 5 MB for each range, ask the rate-limited Hub each time where the file
is kept, and not notice a new commit.
"""

from cellpipes._io.filesystems import Driver, discard_driver, driver_for
from cellpipes._io.options import StorageOptions
from cellpipes._io.web import WebClient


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
