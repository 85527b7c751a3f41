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
_REMEDY = "Restore access to it, or give a pattern or a list of files that leaves it out."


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
    if "*" not in path and urls.is_http(name) and not folder.is_dir():
        return [location]  # Perhaps a zarr store on a server that lists nothing.
    if found := find(folder, [urls.plain_name(name, part) for part in path[cut:].split("/") if part]):
        return found
    if "*" not in path:  # Perhaps no pattern at all.
        return [location]
    advice = " A web server must list its folders for a pattern to work." if urls.is_http(name) else ""
    raise refusal or FileNotFoundError(f"Nothing matches {location.name}.{advice}")


def find(folder: Location, parts: Sequence[str]) -> list[Location]:
    """Return what lies at `parts` below `folder`. Numbers in names sort by value: plate2, then plate10."""
    from natsort import natsorted

    # Once a listing has named a folder, it is an error if the folder then seems not to exist.
    found, are_listed = [folder], False
    parts = [*parts, "*"] if parts[-1:] == ["**"] else parts
    for number, part in enumerate(parts, 1):
        is_last = number == len(parts)
        if part == "**":
            found, are_listed = _with_folders_below(found, are_listed=are_listed), False
        elif _WILDCARD.search(part):
            match = partial(_matches, pattern=part, only_folders=not is_last, is_listed=are_listed)
            found, are_listed = [each for some in _each(match, found) for each in some], True
        else:
            found, are_listed = [_child(each, part) for each in found], False
            if is_last:
                there = _each(_exists, found)
                found = [each for each, exists in zip(found, there, strict=True) if exists]
    # Sorted by name first, since "a1" and "a01" tie.
    by_name = sorted(set(found), key=str)
    return natsorted(by_name, lambda each: urls.plain_name(each.name, each.name).split("/"))


def _child(folder: Location, name: str) -> Location:
    """Return what is in a folder under this name, unless a broken link would make it seem absent."""
    child = folder / name
    for each in () if folder.is_remote else (folder, child):
        if os.path.islink(each.name) and not each.exists():
            raise _unlisted(each)
    return child


def _exists(location: Location) -> bool:
    """Do as `Location.exists`, which takes a web folder that refuses its listing for none."""
    return (location.is_file() or bool(location._entries())) if location.is_remote else location.exists()


def _unlisted(folder: Location) -> OSError:
    reason = "gives no listing" if folder.is_remote else "is a broken link, or has been removed"
    return OSError(f"{folder.name} {reason}, so the pattern's matches there would be left out. {_REMEDY}")


def _matches(folder: Location, pattern: str, *, only_folders: bool, is_listed: bool) -> list[Location]:
    try:
        entries = folder._entries()
    except (PermissionError, RefusedError) as error:
        error.add_note(f"A pattern needs the listing of {folder.name}. {_REMEDY}")
        raise
    if entries is None and is_listed:
        raise _unlisted(folder)
    names = [name for name, is_folder in (entries or {}).items() if is_folder or not only_folders]
    if pattern in names and "*" not in pattern:
        return [folder / pattern]
    # Hidden files are left out, such as the "._a.h5ad" that macOS puts beside "a.h5ad".
    shown = (name for name in names if pattern.startswith(".") or not name.startswith("."))
    return [folder / name for name in shown if fnmatchcase(name, pattern)]


def _with_folders_below(folders: list[Location], *, are_listed: bool) -> list[Location]:
    """Return these folders and all in them. One that links lead to again, as in a loop, comes once."""
    found: dict[str, Location] = {}
    while folders:
        real = {
            each.name if each.is_remote else os.path.realpath(each.name): each
            for each in sorted(folders, key=str, reverse=True)
        }
        new = {name: each for name, each in real.items() if name not in found}
        found |= new
        match = partial(_matches, pattern="*", only_folders=True, is_listed=are_listed)
        folders, are_listed = [each for some in _each(match, list(new.values())) for each in some], True
    return list(found.values())


def _each(ask: Callable[[Location], T], locations: list[Location]) -> list[T]:
    """Ask about each location, and about remote ones concurrently."""
    if len(locations) < 2 or not locations[0].is_remote:
        return list(map(ask, locations))
    with closing(ThreadPool(min(IN_FLIGHT, len(locations)))) as threads:
        return [task.result() for task in [threads.submit(ask, each) for each in locations]]
