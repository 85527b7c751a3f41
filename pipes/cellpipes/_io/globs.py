"""Wildcards in paths and URLs, with the meaning that a shell gives them.

fsspec's `glob` takes a folder that it fails to list for an empty one, which would silently lose files. It and
`glob.glob` also take the brackets in a real folder's name for a pattern.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from cellpipes._io import urls
from cellpipes._io.failures import RefusedError
from cellpipes._io.network import IN_FLIGHT
from cellpipes._runtime.threads import ThreadPool

if TYPE_CHECKING:
    from cellpipes._io.location import Location

T = TypeVar("T")

_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")


def expand(location: Location) -> list[Location]:
    name, query = urls.split_query(location.address)
    top, path = urls.split_host(name) if location.is_remote else ("", name)
    wildcard = _WILDCARD.search(path)
    if wildcard is None:
        return [location]
    cut = path.rfind("/", 0, wildcard.start())
    folder = location._at(f"{top}{path[:cut]}{query}" or "/")
    refusal = None
    try:
        if location.exists():
            return [location]
    except (PermissionError, RefusedError) as error:  # A server may take offence at the wildcard itself.
        refusal = error
    if found := find(folder, [urls.plain_name(name, part) for part in path[cut:].split("/") if part]):
        return found
    if "*" not in path:  # Perhaps a zarr store on a server that lists nothing.
        return [location]
    advice = " A web server must list its folders for a pattern to work." if urls.is_http(name) else ""
    raise refusal or FileNotFoundError(f"Nothing matches {location.name}.{advice}")


def find(folder: Location, parts: Sequence[str]) -> list[Location]:
    """Return what lies at `parts` below `folder`. Numbers in names sort by value: plate2, then plate10."""
    from natsort import natsorted

    found = [folder]
    parts = [*parts, "*"] if parts[-1:] == ["**"] else parts
    for number, part in enumerate(parts, 1):
        is_last = number == len(parts)
        if part == "**":
            found = _with_folders_below(found)
        elif _WILDCARD.search(part):
            matches = _each(partial(_matches, pattern=part, only_folders=not is_last), found)
            found = [match for some in matches for match in some]
        else:
            found = [each / part for each in found]
            if is_last:
                there = _each(lambda each: each.exists(), found)
                found = [each for each, exists in zip(found, there, strict=True) if exists]
    # Sorted by name first, since "a1" and "a01" tie.
    by_name = sorted(set(found), key=str)
    return natsorted(by_name, lambda each: urls.plain_name(each.name, each.name).split("/"))


def _matches(folder: Location, pattern: str, *, only_folders: bool) -> list[Location]:
    names = [name for name, is_folder in folder._entries().items() if is_folder or not only_folders]
    if pattern in names and "*" not in pattern:
        return [folder / pattern]
    # Hidden files are left out, such as the "._a.h5ad" that macOS puts beside "a.h5ad".
    shown = (name for name in names if pattern.startswith(".") or not name.startswith("."))
    return [folder / name for name in shown if fnmatchcase(name, pattern)]


def _with_folders_below(folders: list[Location]) -> list[Location]:
    """Return these folders and all in them. One that links lead to again, as in a loop, comes once."""
    found: dict[str, Location] = {}
    while folders:
        real = {
            each.name if each.is_remote else os.path.realpath(each.name): each
            for each in sorted(folders, key=str, reverse=True)
        }
        new = {name: each for name, each in real.items() if name not in found}
        found |= new
        below = _each(partial(_matches, pattern="*", only_folders=True), list(new.values()))
        folders = [folder for some in below for folder in some]
    return list(found.values())


def _each(ask: Callable[[Location], T], locations: list[Location]) -> list[T]:
    """Ask about each location, and about remote ones concurrently."""
    if len(locations) < 2 or not locations[0].is_remote:
        return list(map(ask, locations))
    with closing(ThreadPool(min(IN_FLIGHT, len(locations)))) as threads:
        return [task.result() for task in [threads.submit(ask, each) for each in locations]]
