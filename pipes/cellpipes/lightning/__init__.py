"""Pipes as a Lightning data module."""

from cellpipes._imports import require as _require

_require("lightning", "lightning", __name__)

from cellpipes.lightning._data_module import DataModule  # noqa: E402

__all__ = ["DataModule"]
