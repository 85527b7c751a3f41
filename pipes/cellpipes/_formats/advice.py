"""What to tell people about files that no format reads."""

import re
import zlib
from contextlib import suppress

from cellpipes._formats.containers.nodes import Group
from cellpipes._io.location import Location

# R compresses with gzip, bzip2 or xz, so the name counts as well as the content.
_R_NAME = re.compile(r".*\.(rds|rdata|rda|robj|qs2?)(\.gz)?", re.IGNORECASE)
_R_STARTS = (b"X\n\0\0\0", b"RDX2\n", b"RDX3\n")


def refuse_h5seurat(root: Group, name: str) -> None:
    if "assays" in root and ("meta.data" in root or "cell.names" in root):
        raise ValueError(
            f"{name} is a Seurat h5Seurat file, which cellpipes does not read. Convert it in R, with "
            'SeuratDisk::Convert("in.h5seurat", dest = "h5ad"), and open the h5ad. `cellpipes inspect` shows '
            "which of its matrices has the counts."
        )


def advice_on_file(location: Location) -> str:
    """Return what to do about the things that downloads most often leave in place of the data."""
    if location.is_dir():
        return "To stack the files of a folder, give a list of them. "
    if not location.is_file():  # Opening a named pipe would wait for a writer.
        return ""
    with location.open() as file:
        start = file.read(512)
    if not start:
        return "It is empty. "
    if _R_NAME.fullmatch(location.basename) or _unzipped(start).startswith(_R_STARTS):
        return (
            "It is an R object (.rds or .RData), such as Seurat saves, which only R reads. Convert it there, "
            'with anndataR::write_h5ad(readRDS("in.rds"), "out.h5ad"), and open the h5ad. '
        )
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04")) or start[257:262] == b"ustar":
        return "It is compressed as a whole, or an archive: unpack it first. "
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`. "
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "It is a web page: check the link that it came from. "
    return ""


def _unzipped(start: bytes) -> bytes:
    with suppress(zlib.error):
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, 16)
    return start
