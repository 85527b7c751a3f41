"""scvi-tools' models, trained and applied on `Cells` with no matrix loaded whole."""

from importlib.util import find_spec as _find_spec

if _find_spec("scvi") is None:
    raise ImportError("cellpipes.scvi needs scvi-tools: run `pip install '.[scvi]'` in the cellpipes folder.")

from cellpipes.scvi._models import MULTIVI, PEAKVI, SCANVI, SCVI, TOTALVI

__all__ = ["MULTIVI", "PEAKVI", "SCANVI", "SCVI", "TOTALVI"]
