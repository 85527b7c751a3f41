"""How long to go on asking a server that fails.

fsspec retries nothing over HTTP, and its drivers for object stores give up within seconds.
"""

import asyncio
import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from cellpipes._io import urls
from cellpipes._io.failures import NO_SUCH_OBJECT, is_transient, pause_requested_by

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

# Seconds of failures to sit through: from a server that has worked, and from one that may be a typing error.
RETRY_SECONDS, FIRST_RETRY_SECONDS = 180.0, 3.0
# Seconds that one attempt may take. Requests are a few MB at most, except for whole zarr chunks.
ATTEMPT_SECONDS = 120.0
# Seconds before each further attempt, of which the last repeats: few for a dropped connection, then more.
_PAUSES = (0.05, 0.2, 0.8, 3.0, 5.0, 10.0)
# Rate limits are counted over minutes. A longer `Retry-After` means that the server is closed.
_LONGEST_PAUSE = 600.0
# Seconds for which a server's last answer or outage tells what to expect of it.
_REMEMBERED_SECONDS = 60.0
# Seconds of failures after which the user is told why nothing moves.
_LOG_AFTER_SECONDS = 10.0

_log = logging.getLogger("cellpipes")
# Not the global generator, which belongs to the user's seed.
_jitter = random.SystemRandom()
pause = asyncio.sleep


def _requested(state: "RetryCallState") -> float | None:
    error = state.outcome.exception() if state.outcome else None
    return None if error is None else pause_requested_by(error)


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
        if _waited(state) < RETRY_SECONDS and (requested or 0) <= _LONGEST_PAUSE:
            return False
        self._given_up = now
        return True

    def before_pause(self, state: "RetryCallState", *, host: str) -> None:
        now = time.monotonic()
        self.busy_until = max(self.busy_until, now + (_requested(state) or 0))
        if _waited(state) >= _LOG_AFTER_SECONDS and now - self._reported > _REMEMBERED_SECONDS:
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
        retry=tenacity.retry_if_exception(is_transient),
        wait=_next_pause,
        stop=partial(server.gives_up, has_worked=has_worked or now - server.answered < _REMEMBERED_SECONDS),
        before_sleep=partial(server.before_pause, host=host),
        sleep=pause,
        reraise=True,
    )
    if now < server.busy_until:
        await pause(server.busy_until - now)
    return await retrying(attempt)
