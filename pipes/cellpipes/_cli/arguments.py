"""The sources that a command line names."""

import os
import re
from collections.abc import Sequence

_NAMED = re.compile(r"(?P<name>[^/=:]+)=(?P<path>.+)", re.DOTALL)


def parse_sources(words: Sequence[str]) -> list[str] | list[dict[str, str]]:
    """Return the datasets to stack. The n-th `rna=` goes with the n-th `atac=`."""
    # A path may hold an equals sign, as in sample=1/cells.h5ad.
    matches = [None if os.path.exists(word) else _NAMED.fullmatch(word) for word in words]
    named: dict[str, list[str]] = {}
    for match in filter(None, matches):
        named.setdefault(match["name"], []).append(match["path"])
    if not named:
        return list(words)
    if None in matches:
        raise ValueError(
            f"{words[matches.index(None)]} has no modality name. Give all as NAME=PATH, or none."
        )
    if len({len(paths) for paths in named.values()}) > 1:
        counts = ", ".join(f"{len(paths)} for {name}" for name, paths in named.items())
        raise ValueError(f"Each modality needs one file for each sample, but there are {counts}.")
    return [dict(zip(named, sample, strict=True)) for sample in zip(*named.values(), strict=True)]
