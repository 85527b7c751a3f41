"""Reads from S3 and Google Cloud Storage, each of which takes one request and proves the object's version.

With the drivers' `cat_file`, a second request would have to ask for the version. s3fs's also asks for a whole
object's size first, and gcsfs's of 2026.8 splits a suffix range wrongly. So these use the drivers' private
methods, and trust only the answer to show which bytes of which version it holds.
"""

from cellpipes._errors import changed
from cellpipes._io import urls
from cellpipes._io.remote import web
from cellpipes._io.remote.drivers import GOOGLE, S3, Driver
from cellpipes._io.remote.retries import RefusedError
from cellpipes._io.remote.versions import Headers, Version


def is_bucket(url: str) -> bool:
    return urls.protocol_of(url) in (*S3, *GOOGLE)


async def fetch(
    driver: Driver, url: str, start: int, stop: int | None, version: Version | None
) -> tuple[bytes, Headers]:
    """Do as `web.fetch`."""
    package, read = ("s3fs", _from_s3) if urls.protocol_of(url) in S3 else ("gcsfs", _from_google)
    wanted = web.spell_range(start, stop)
    try:
        body, headers = await read(driver, url, {"Range": f"bytes={wanted}"} if wanted else {}, version)
    except (AttributeError, LookupError, TypeError) as error:
        raise ImportError(
            f"cellpipes cannot read {url} with this version of {package} ({error!r}). Install an earlier one."
        ) from error
    if not web.is_range(body, headers, start, stop):
        raise RefusedError(f"{package} gave other bytes of {url} than the range {wanted} that was asked for.")
    return body, headers


async def _from_s3(s3: Driver, url: str, part: Headers, version: Version | None) -> tuple[bytes, Headers]:
    bucket, key, version_id = s3.split_path(url)
    pinned = {"VersionId": version_id} if version_id else {}
    reply = await s3._call_s3("get_object", Bucket=bucket, Key=key, **part, **pinned, **s3.req_kw)
    try:
        # Not `If-Match`, which another S3 service might ignore. Some also list tags without their quotes.
        if version and version.tag and reply.get("ETag", "").strip('"') != version.tag.strip('"'):
            raise changed(url, "it was replaced")
        return bytes(await reply["Body"].read()), reply["ResponseMetadata"]["HTTPHeaders"]
    finally:
        reply["Body"].close()


async def _from_google(
    google: Driver, url: str, part: Headers, version: Version | None
) -> tuple[bytes, Headers]:
    tag = (version and version.tag) or None
    try:
        reply = await google._call("GET", google.url(url), headers=part, ifGenerationMatch=tag)
    except FileExistsError:  # gcsfs's word for a precondition that has failed.
        raise changed(url, "it was replaced") from None
    headers, body = reply[0], reply[-1]
    if tag and headers.get("x-goog-generation", tag) != tag:
        raise changed(url, "it was replaced")
    return bytes(body), headers
