"""Hugging Face's `Trainer` on pipes."""

try:
    from cellpipes.transformers._trainer import Trainer
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("transformers", "accelerate"):
        raise
    raise ImportError(
        "cellpipes.transformers needs transformers and accelerate: run `pip install '.[transformers]'` in "
        "the cellpipes folder."
    ) from error

__all__ = ["Trainer"]
