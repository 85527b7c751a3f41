"""Reads from S3 and Google Cloud Storage, each of which takes one request and proves the object's version.

With the drivers' `cat_file`, a second request would have to ask for the version. s3fs's also asks for a whole
object's size first, and gcsfs's of 2026.8 splits a suffix range wrongly.
"""

from cellpipes._errors import changed
from cellpipes._io import urls
from cellpipes._io.remote.drivers import GOOGLE, S3, Driver
from cellpipes._io.remote.web import Version


def is_bucket(url: str) -> bool:
    return urls.protocol_of(url) in (*S3, *GOOGLE)


async def fetch(driver: Driver, url: str, wanted: str, version: Version | None) -> bytes:
    """Return the range `wanted`, or the whole object if that is empty. It must be of `version`, if given."""
    read = _from_s3 if urls.protocol_of(url) in S3 else _from_google
    body = await read(driver, url, {"Range": f"bytes={wanted}"} if wanted else {}, version and version.tag)
    if body is None:
        raise changed(url, "it was replaced")
    return body


async def _from_s3(s3: Driver, url: str, part: dict[str, str], tag: str | None) -> bytes | None:
    bucket, key, version_id = s3.split_path(url)
    pinned = {"VersionId": version_id} if version_id else {}
    reply = await s3._call_s3("get_object", Bucket=bucket, Key=key, **part, **pinned, **s3.req_kw)
    try:
        # Not `If-Match`, which another S3 service might ignore. Some also list tags without their quotes.
        if tag and reply.get("ETag", "").strip('"') != tag.strip('"'):
            return None
        return bytes(await reply["Body"].read())
    finally:
        reply["Body"].close()


async def _from_google(google: Driver, url: str, part: dict[str, str], tag: str | None) -> bytes | None:
    try:
        _, body = await google._call("GET", google.url(url), headers=part, ifGenerationMatch=tag or None)
    except FileExistsError:  # gcsfs's word for a precondition that has failed.
        return None
    return bytes(body)
