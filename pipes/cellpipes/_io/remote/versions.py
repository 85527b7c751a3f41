"""What tells one version of a remote object from another."""

import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple, TypeAlias

from cellpipes._errors import changed
from cellpipes._io import urls

# Of an answer. Names in lower case find them.
Headers: TypeAlias = Mapping[str, str]

# Dates are whole seconds, and servers set their clock's text only once in each.
_ROUNDING_SECONDS = 2
# Of one array's files. They take about 60 MB.
_MOST_TAGS = 1 << 18


class Version(NamedTuple):
    size: int
    # Empty if the server sends nothing that would differ for another file of this size.
    tag: str
    serves_ranges: bool = True
    # When it was written, if the server tells.
    modified: str = ""


def tag_in(headers: Headers) -> str:
    return headers.get("etag") or headers.get("last-modified") or ""


def seconds_between(earlier: str, later: str) -> float | None:
    """Compare two dates as headers spell them, or return None if either is none."""
    first, second = parsedate_tz(earlier), parsedate_tz(later)
    return mktime_tz(second) - mktime_tz(first) if first and second else None


class RewriteWatch:
    """Tells from answers alone that a zarr store's files were written again. It has too many to ask for each.

    A file must keep the tag that it first had, and be older than the watch. Only the second holds for files
    that this process has not read yet.
    """

    def __init__(self) -> None:
        self._began = time.time()
        self._tags: dict[str, str] = {}
        self.trusts_dates = True

    def check_tag(self, url: str, headers: Headers) -> None:
        tag = tag_in(headers)
        if len(self._tags) < _MOST_TAGS:
            self._tags.setdefault(url, tag)
        if self._tags.get(url, tag) != tag:
            raise changed(urls.shown(url), "it was replaced")

    def seems_new(self, headers: Headers, asked_at: float, *, or_future: bool = False) -> bool:
        """Return whether an answer dates its file after the start of the watch, and not in the future."""
        # Both dates are the server's, so its clock need not agree with ours.
        age = seconds_between(headers.get("last-modified", ""), headers.get("date", ""))
        cached_for = int(text) if (text := headers.get("age", "")).isdigit() else 0
        least_age = asked_at - self._began - _ROUNDING_SECONDS - cached_for
        return self.trusts_dates and age is not None and age < least_age and (or_future or age >= 0)

    def check_missing(self, url: str) -> None:
        if url in self._tags:
            raise changed(urls.shown(url), "it was deleted")
