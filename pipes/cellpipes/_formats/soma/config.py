"""fsspec's `storage_options` as TileDB's configuration, and back. TileDB has clients of its own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_S3 = {
    "anon": "vfs.s3.no_sign_request",
    "requester_pays": "vfs.s3.requester_pays",
    "key": "vfs.s3.aws_access_key_id",
    "secret": "vfs.s3.aws_secret_access_key",
    "token": "vfs.s3.aws_session_token",
}
_S3_SYNONYMS = {
    "username": "key",
    "password": "secret",
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
}


def tiledb_config(url: str, storage_options: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that lead TileDB to where fsspec found `url`."""
    import fsspec.config

    scheme = urlsplit(url).scheme
    if scheme not in ("s3", "gs", "gcs"):
        raise ValueError(
            f"{url} is a TileDB-SOMA experiment, and only s3:// and gs:// URLs of those are opened. Download "
            "it, or open it with tiledbsoma and give cellpipes the Experiment."
        )
    options = {**fsspec.config.conf.get("s3" if scheme == "s3" else "gcs", {}), **storage_options}
    options |= options.pop("client_kwargs", None) or {}
    options = {name: value for name, value in options.items() if value is not None}
    config = _take_s3(options) if scheme == "s3" else _take_gcs(options)
    if options:
        # Ignoring one, such as a profile, could lead TileDB to another server or bill another account.
        raise ValueError(
            f"TileDB, which reads {url}, has no setting for the storage options {sorted(options)}. Leave "
            "them out, or open the experiment with a tiledbsoma context and give cellpipes the Experiment."
        )
    return config


def _take_s3(options: dict[str, Any]) -> dict[str, str]:
    config = {}
    for name in list(options):
        if setting := _S3.get(_S3_SYNONYMS.get(name, name)):
            value = options.pop(name)
            config[setting] = str(value).lower() if isinstance(value, bool) else str(value)
    if region := options.pop("region_name", None):
        config["vfs.s3.region"] = region
    default = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint := options.pop("endpoint_url", default):
        parts = urlsplit(endpoint)
        config["vfs.s3.scheme"], config["vfs.s3.endpoint_override"] = parts.scheme, parts.netloc + parts.path
        config["vfs.s3.use_virtual_addressing"] = "false"
    return config


def _take_gcs(options: dict[str, Any]) -> dict[str, str]:
    settings = {"project": "vfs.gcs.project_id", "endpoint_url": "vfs.gcs.endpoint"}
    config = {setting: str(options.pop(name)) for name, setting in settings.items() if name in options}
    if isinstance(token := options.get("token"), str) and os.path.isfile(token):
        config["vfs.gcs.service_account_key"] = Path(options.pop("token")).read_text()
    return config


def s3_options(config: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that lead fsspec to where TileDB reads."""
    flags = {"true": True, "false": False}
    options: dict[str, Any] = {
        name: flags.get(value, value) for name, setting in _S3.items() if (value := config.get(setting))
    }
    if endpoint := config.get("vfs.s3.endpoint_override"):
        scheme = config.get("vfs.s3.scheme", "https")
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := config.get("vfs.s3.region"):
        options["client_kwargs"] = {"region_name": region}
    return options
