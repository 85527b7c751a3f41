"""The data that a command line names: how to open it, and the code that opens it in the same way."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cellpipes
from cellpipes._cli.output import LINE, literal
from cellpipes._io.location import Location
from cellpipes._io.urls import options_in_force, shown

_NAMED = re.compile(r"(?P<name>[^/=:]+)=(?P<path>.+)", re.DOTALL)


@dataclass(frozen=True)
class Sources:
    """The arguments of `cellpipes.open`, apart from the storage options, which hold for the whole command."""

    data: Sequence[Any]
    # Only those that were given.
    options: Mapping[str, Any]

    def using(self, **options: Any) -> "Sources":
        """Return the same sources with more options. One that is None is left as it is."""
        return Sources(self.data, {**self.options, **{k: v for k, v in options.items() if v is not None}})

    def open(self, **options: Any) -> cellpipes.Cells:
        return cellpipes.open(self.data, **self.using(**options).options)

    def script(self, stages: str, workers: int = 0) -> str:
        """Return code that opens these sources, applies `stages`, and prints a batch's shapes."""
        arguments = [literal(_without_secrets(self.data if len(self.data) > 1 else self.data[0]))]
        arguments += [f"{name}={literal(value)}" for name, value in self.options.items()]
        if storage_options := options_in_force():
            arguments.append(f"storage_options={storage_options!r}")  # With its secrets hidden.
        opening = f"cells = cellpipes.open({', '.join(arguments)})"
        if len(opening) > LINE:
            opening = "".join(["cells = cellpipes.open(\n", *(f"    {each},\n" for each in arguments), ")"])
        return (
            f"import cellpipes\n\n{opening}\npipe = cells{stages}\n"
            f"with pipe.loader({f'workers={workers}' if workers else ''}) as loader:\n"
            "    for batch in loader:\n"
            "        print({key: tuple(value.shape) for key, value in batch.items()})\n"
            "        break\n"
        )


def _without_secrets(data: object) -> object:
    if isinstance(data, dict):
        return {name: _without_secrets(each) for name, each in data.items()}
    return [_without_secrets(each) for each in data] if isinstance(data, list) else shown(str(data))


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
