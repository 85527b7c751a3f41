"""Pipes as a Lightning data module."""

try:
    from cellpipes.lightning._data_module import DataModule
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise
    raise ImportError(
        "cellpipes.lightning needs Lightning: run `pip install '.[lightning]'` in the cellpipes folder."
    ) from error

__all__ = ["DataModule"]
