"""The sources and pictures that a command line names."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cellpipes._io.location import Location

_NAMED = re.compile(r"(?P<name>[^/=:]+)=(?P<path>.+)", re.DOTALL)
_PICTURES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def parse_sources(words: Sequence[str]) -> list[str] | list[dict[str, str]]:
    """Return the datasets to stack. The n-th `rna=` goes with the n-th `atac=`."""
    # A path may hold an equals sign, as in sample=1/cells.h5ad.
    matches = [None if os.path.exists(word) else _NAMED.fullmatch(word) for word in words]
    named: dict[str, list[str]] = {}
    for match in filter(None, matches):
        named.setdefault(match["name"], []).extend(_expand(match["path"]))
    if not named:
        return [path for word in words for path in _expand(word)]
    if None in matches:
        raise ValueError(
            f"{words[matches.index(None)]} has no modality name. Give all as NAME=PATH, or none."
        )
    if len({len(paths) for paths in named.values()}) > 1:
        counts = ", ".join(f"{len(paths)} for {name}" for name, paths in named.items())
        raise ValueError(f"Each modality needs one file for each sample, but there are {counts}.")
    return [dict(zip(named, sample, strict=True)) for sample in zip(*named.values(), strict=True)]


def _expand(word: str) -> list[str]:
    """Return the matches of a pattern that the shell has left, as in a URL; or the word, as it was typed."""
    location = Location(word)
    found = location.expand()
    return [word] if found == [location] else [each.address for each in found]


def picture_path(text: str, flag: str) -> Path:
    """Return where to save a picture. It is checked before the work that the picture shows."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in _PICTURES or path.is_dir():
        raise ValueError(f"{flag} must name a file that ends in one of {', '.join(_PICTURES)}, not {text}.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(f"Cannot write {text}: {path.parent.absolute()} is not a writable folder.")
    return path


# Guessing which obs column a user would look at first.

# From the most telling name to the least.
_HINTS = (r"cell.?type", r"annot|label|class", r"leiden|louvain|cluster|ident", r"tissue|condition")
# A column with more is likelier to hold ids than labels.
_MOST_CLASSES = 500


def best_label(classes: Mapping[str, int]) -> str | None:
    """Choose among columns, given each one's number of classes."""

    def rank(name: str) -> tuple[int, bool, bool]:
        hint = next((i for i, each in enumerate(_HINTS) if re.search(each, name, re.IGNORECASE)), len(_HINTS))
        return hint, name.endswith("_id"), classes[name] == 2

    return min((name for name, n in classes.items() if 2 <= n <= _MOST_CLASSES), key=rank, default=None)
