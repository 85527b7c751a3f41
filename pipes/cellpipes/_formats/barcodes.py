"""The one rule for matching barcodes with Cell Ranger's "-1" to those without it."""

from __future__ import annotations

from collections.abc import Iterable

from numpy.typing import ArrayLike

from cellpipes._imports import pd

SUFFIX = "-1"


def why_suffix_counts(barcodes: Iterable[ArrayLike], *, merges_cells: bool) -> str:
    """Return a sentence that says why the suffix cannot be ignored, or "" if it can.

    `barcodes` are all those of every side, in pieces. `merges_cells` says whether one side has a barcode both
    with the suffix and without it.
    """
    if (example := _other_suffix(barcodes)) is not None:
        why = f"there are other suffixes too, as in {example!r}, and a barcode with none could be either"
    elif merges_cells:
        why = "some barcodes occur both with it and without it"
    else:
        return ""
    return f' The suffix "{SUFFIX}" is not ignored, because {why}. Spell both sides alike.'


def _other_suffix(barcodes: Iterable[ArrayLike]) -> str | None:
    """Return a barcode that ends in -2, -3 and so on, as those of an aggregated run do, if there is one."""
    for values in barcodes:
        texts = pd.Series(values).dropna().astype(str)
        if len(found := texts[texts.str.contains(r"-(?!1\s*$)\d+\s*$")]):
            return str(found.iloc[0])
    return None
