"""Hugging Face's `Trainer` on pipes."""

from cellpipes._imports import require as _require

_require("transformers", "transformers", __name__)
_require("accelerate", "transformers", __name__)

from cellpipes.transformers._trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
