"""scvi-tools' models, trained and applied on `Cells` with no matrix loaded whole."""

from cellpipes._imports import require as _require

_require("scvi", "scvi", __name__)

from cellpipes.scvi._models import MULTIVI, PEAKVI, SCANVI, SCVI, TOTALVI  # noqa: E402

__all__ = ["MULTIVI", "PEAKVI", "SCANVI", "SCVI", "TOTALVI"]
