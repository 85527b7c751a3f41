"""What a failed request means: whether to send it again, and what to tell the user."""

import errno
import re
import traceback
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from time import time

from cellpipes._errors import FileChangedError
from cellpipes._io import urls
from cellpipes._io.options import StorageOptions, hide_secrets

NO_SUCH_OBJECT = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# Wrong options, URLs and certificates.
_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, ImportError, NotImplementedError)
# aiohttp's errors quote a request's headers, and so a URL's password in base64.
_BASIC_AUTHORIZATION = re.compile(r"(?<=Basic )[A-Za-z0-9+/]+=*(?=['\"])")
_ANONYMOUS = {
    "s3": '{"anon": True}',
    "s3a": '{"anon": True}',
    "gs": '{"token": "anon"}',
    "gcs": '{"token": "anon"}',
}


class RefusedError(OSError):
    """An answer that asking again would not change."""


class BusyError(ConnectionError):
    """A server's request to be left alone, for at least `seconds`."""

    seconds = 0.0


def is_transient_status(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def requested_pause(status: int, headers: Mapping[str, str]) -> float | None:
    """Return the seconds that an answer asks us to wait, or None if it does not ask."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        return float(text)
    if then := parsedate_tz(text):
        now = parsedate_tz(headers.get("Date", ""))  # The server's clock, as ours may differ.
        return max(0.0, mktime_tz(then) - (mktime_tz(now) if now else time()))
    return 0.0 if status == 429 else None


def _answer_in(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """Return the status and headers of the answer that a driver's error holds. The status is 0 for none."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore's, which s3fs gives as the cause.
            about = response.get("ResponseMetadata", {})
            headers = {name.title(): value for name, value in about.get("HTTPHeaders", {}).items()}
            return about.get("HTTPStatusCode", 0), headers
        # As httpx, aiohttp and gcsfs name it.
        for holder, name in ((response, "status_code"), (each, "status"), (each, "code")):
            if isinstance(status := getattr(holder, name, None), int):
                if status == 400 and type(holder).__module__.startswith("aiohttp"):
                    return 0, {}  # Its word for an answer that broke off.
                return status, getattr(holder, "headers", None) or {}
    return 0, {}


def pause_requested_by(error: BaseException) -> float | None:
    return error.seconds if isinstance(error, BusyError) else requested_pause(*_answer_in(error))


def lacks_credentials(error: BaseException) -> bool:
    return "Credential" in type(error).__name__  # Each driver has classes of its own.


def is_transient(error: BaseException) -> bool:
    """Return whether another attempt could succeed."""
    final = (*NO_SUCH_OBJECT, *_MISTAKES, PermissionError, RefusedError, FileChangedError)
    if not isinstance(error, Exception) or isinstance(error, final) or lacks_credentials(error):
        return False
    status = _answer_in(error)[0]
    if status >= 400 and not is_transient_status(status):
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
    elif is_transient(error):
        explained = ConnectionError(f"Could not read {url}: {str(shown) or type(error).__name__}")
    elif anonymous and (isinstance(error, PermissionError) or _answer_in(error)[0] == 401):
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
