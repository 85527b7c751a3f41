"""The arguments that commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

N = TypeVar("N", int, float)

_NAMED = re.compile(r"(?P<name>[^/=:]+)=(?P<path>.+)", re.DOTALL)


def parse_sources(words: Sequence[str]) -> list[str] | list[dict[str, str]]:
    """Give the items to stack. The n-th `rna=` goes with the n-th `atac=`."""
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


def at_least(least: N) -> Callable[[str], N]:
    """Make an argparse type for numbers like `least`."""

    def number(text: str) -> N:
        value = type(least)(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return value

    return number


def add_matrix_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--matrix",
        action="append",
        metavar="NAME",
        help="a matrix such as layers/counts or rna/layers/counts; can be repeated (default: each X)",
    )
