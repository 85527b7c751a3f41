"""What a failed request means: whether to send it again, for how long, and what to tell the user.

fsspec retries nothing over HTTP, and its drivers for object stores give up within seconds.
"""

import asyncio
import errno
import logging
import math
import random
import re
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from email.utils import formatdate
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from cellpipes._errors import FileChangedError
from cellpipes._io import urls
from cellpipes._io.remote.versions import seconds_between
from cellpipes._io.urls import StorageOptions, hide_secrets

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

NO_SUCH_OBJECT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# Wrong options, URLs and certificates.
_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, ImportError, NotImplementedError)
# aiohttp's errors quote a request's headers, and so a URL's password in base64.
_BASIC_AUTHORIZATION = re.compile(r"(?<=Basic )[A-Za-z0-9+/]+=*(?=['\"])")
_ANONYMOUS = dict.fromkeys(("s3", "s3a"), '{"anon": True}')
_ANONYMOUS |= dict.fromkeys(("gs", "gcs"), '{"token": "anon"}')

# Seconds of failures to sit through: from a server that has worked, and from one that may be a typing error.
RETRY_SECONDS, FIRST_RETRY_SECONDS = 180.0, 3.0
# Seconds that one attempt may take. Requests are a few MB at most, except for whole zarr chunks.
ATTEMPT_SECONDS = 120.0
# Seconds before each further attempt, of which the last repeats: few for a dropped connection, then more.
_PAUSES = (0.05, 0.2, 0.8, 3.0, 5.0, 10.0)
# Rate limits are counted over minutes. A longer `Retry-After` means that the server is closed.
_LONGEST_PAUSE, _MOST_LONG_PAUSES = 600.0, 3
# Seconds for which a server's last answer or outage tells what to expect of it.
_REMEMBERED_SECONDS = 60.0
# Seconds of failures after which the user is told why nothing moves.
_LOG_AFTER_SECONDS = 10.0

_log = logging.getLogger("cellpipes")
# Not the global generator, which belongs to the user's seed.
_jitter = random.SystemRandom()
pause = asyncio.sleep


class RefusedError(OSError):
    """An answer that asking again would not change."""


class TransientError(ConnectionError):
    """An answer whose status says to ask again."""

    status: int
    headers: Mapping[str, str]


def is_transient_status(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _requested_pause(error: BaseException | None) -> float | None:
    """Return the seconds that the answer in an error asks us to wait, or None if it does not ask."""
    status, headers = (0, {}) if error is None else _answer_in(error)
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        return float(text)
    now = headers.get("Date") or formatdate()  # The server's clock, as ours may differ.
    if (seconds := seconds_between(now, text)) is not None:
        return max(0.0, seconds)
    if status != 429:
        return None
    # As the Hugging Face Hub tells when its window of five minutes ends.
    window = re.search(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return float(window[1]) if window else 0.0


def _answer_in(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """Return the status and headers of the answer that a driver's error holds. The status is 0 for none."""
    if type(error) is OSError and str(error).startswith("Forbidden:"):  # gcsfs keeps nothing else of it.
        return 403, {}
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore's, which s3fs gives as the cause.
            about = response.get("ResponseMetadata", {})
            headers = {name.title(): value for name, value in about.get("HTTPHeaders", {}).items()}
            return about.get("HTTPStatusCode", 0), headers
        # As httpx, aiohttp, `TransientError` and gcsfs name it.
        for holder, name in ((response, "status_code"), (each, "status"), (each, "code")):
            if isinstance(status := getattr(holder, name, None), int):
                if status == 400 and type(holder).__module__.startswith("aiohttp"):
                    return 0, {}  # Its word for an answer that broke off.
                return status, getattr(holder, "headers", None) or {}
    return 0, {}


def lacks_credentials(error: BaseException) -> bool:
    return "Credential" in type(error).__name__  # Each driver has classes of its own.


def _is_transient(error: BaseException) -> bool:
    """Return whether another attempt could succeed."""
    final = (*NO_SUCH_OBJECT, *_MISTAKES, PermissionError, RefusedError, FileChangedError)
    if not isinstance(error, Exception) or isinstance(error, final) or lacks_credentials(error):
        return False
    status = _answer_in(error)[0]
    if status >= 300 and not is_transient_status(status):
        return "RequestTimeout" in str(error.__cause__)  # S3 gives that the status 400.
    return getattr(error, "errno", None) != errno.EINVAL


def without_secrets(error: Exception, url: str, options: StorageOptions) -> Exception:
    """Return the error, or a stand-in if it or one of its causes quotes an option or a URL's secret."""

    def hide(text: str) -> str:
        text = text.replace(url, urls.shown(url))  # Its secret may hold a space or a quote.
        return _BASIC_AUTHORIZATION.sub(urls.HIDDEN, urls.hide_signatures(hide_secrets(text, options)))

    chain = traceback.TracebackException.from_exception(error, limit=0)
    shown = "".join([repr(error), *chain.format()])
    if hide(shown) == shown:
        return error
    if type(error).__module__.partition(".")[0] in ("builtins", "cellpipes") and len(error.args) == 1:
        return type(error)(hide(str(error)))
    return OSError(hide(f"{type(error).__name__}: {error}"))


def explain(error: Exception, url: str, options: StorageOptions) -> Exception:
    """Return what to raise for a request that is not tried again."""
    url, protocol, shown = urls.shown(url), urls.protocol_of(url), without_secrets(error, url, options)
    anonymous = _ANONYMOUS.get(protocol)
    if_public = f" If the bucket is public, pass storage_options={anonymous}." if anonymous else ""
    explained: Exception
    if lacks_credentials(error):
        explained = PermissionError(
            f"There are no usable credentials for {url} ({shown}).{if_public} To sign in, use the provider's "
            "environment variables or configuration, or give the keys in storage_options=."
        )
    elif _is_transient(error):
        asked = f" It asks for a pause of {seconds:,.0f} s." if (seconds := _requested_pause(error)) else ""
        explained = ConnectionError(f"Could not read {url}: {str(shown) or type(error).__name__}{asked}")
    elif anonymous and (isinstance(error, PermissionError) or _answer_in(error)[0] in (401, 403)):
        explained = PermissionError(
            f"Access to {url} is denied ({shown}). Check the name and the credentials.{if_public} If its "
            'requester pays, sign in and pass storage_options={"requester_pays": True}.'
        )
    else:
        if url not in str(shown):
            shown.add_note(f"While reading {url}.")
        if isinstance(error, TypeError) and options:
            shown.add_note(
                f"Check that storage_options= suits {protocol}://. For URLs of several kinds, give each "
                'protocol its own: {"s3": {...}, "https": {...}}.'
            )
        return shown
    explained.__cause__ = shown
    return explained


def _requested(state: "RetryCallState") -> float | None:
    return _requested_pause(state.outcome.exception() if state.outcome else None)


def _waited(state: "RetryCallState") -> float:
    return max(state.idle_for, state.seconds_since_start or 0)


def _next_pause(state: "RetryCallState") -> float:
    """With jitter, so that the ranks of a job do not all come back at once."""
    usual = _PAUSES[min(state.attempt_number, len(_PAUSES)) - 1]
    return max(_requested(state) or 0, usual * _jitter.uniform(1, 1.2))


class _Server:
    """What this process has seen of one host or bucket. Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self.answered = self._given_up = self._reported = -math.inf
        # The end of the pause that it asked for, which holds for all requests.
        self.busy_until = -math.inf

    def gives_up(self, state: "RetryCallState", *, has_worked: bool) -> bool:
        now, requested = time.monotonic(), _requested(state)
        # A failed read is followed by others, which look for the cause. They need not wait again.
        is_down = self._given_up > max(self.answered, now - _REMEMBERED_SECONDS)
        if is_down or (not has_worked and requested is None):
            return max(_waited(state), requested or 0) >= FIRST_RETRY_SECONDS
        # Others behind the same address may use up a rate limit's next window too.
        is_invited = bool(requested) and state.attempt_number <= _MOST_LONG_PAUSES
        if (is_invited or _waited(state) < RETRY_SECONDS) and (requested or 0) <= _LONGEST_PAUSE:
            return False
        self._given_up = now
        return True

    def before_pause(self, state: "RetryCallState", *, host: str) -> None:
        now = time.monotonic()
        self.busy_until = max(self.busy_until, now + (_requested(state) or 0))
        is_long = max(_waited(state), _requested(state) or 0) >= _LOG_AFTER_SECONDS
        if is_long and now - self._reported > _REMEMBERED_SECONDS:
            self._reported = now
            _log.warning("%s is busy or down. cellpipes keeps trying for a few minutes.", host)


_servers: defaultdict[str, _Server] = defaultdict(_Server)


async def with_retries(url: str, request: Callable[[], Awaitable[T]], *, has_worked: bool) -> T:
    """Send a request until it succeeds, fails for good or has failed for too long.

    `has_worked` says that the URL is right, which a new worker could not know from its own requests.
    """
    import tenacity

    host = urls.split_host(url)[0].rpartition("@")[2]
    server, now = _servers[host], time.monotonic()

    async def attempt() -> T:
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                result = await request()
        except NO_SUCH_OBJECT:
            server.answered = time.monotonic()
            raise
        server.answered = time.monotonic()
        return result

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=_next_pause,
        stop=partial(server.gives_up, has_worked=has_worked or now - server.answered < _REMEMBERED_SECONDS),
        before_sleep=partial(server.before_pause, host=host),
        sleep=pause,
        reraise=True,
    )
    if now < server.busy_until:
        await pause(server.busy_until - now)
    return await retrying(attempt)
