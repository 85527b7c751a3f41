"""The text of a fragments file, parsed by pyarrow a block of whole lines at a time.

pyarrow's own streaming reader parses on one thread, knows no comments, and does not tell a bad line's number.
"""

import gzip
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BufferedIOBase
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from cellpipes._errors import reading
from cellpipes._formats.regions.intervals import POSITION_LIMIT
from cellpipes._io.location import Location
from cellpipes._runtime.machine import usable_cpus
from cellpipes._runtime.progress import progress_bar
from cellpipes._runtime.threads import map_on_threads, raise_if_closed
from cellpipes._types import Array

T = TypeVar("T")

# About 90,000 lines, among which the fixed cost of a block is lost.
BLOCK_BYTES = 4 << 20
# One thread decompresses, and it cannot keep more than these busy.
_MOST_THREADS = 4
# A binary file may have no line ends, and must not be read whole in search of one.
_LONGEST_LINE = 1 << 16
_TYPES = {
    "chrom": pa.dictionary(pa.int32(), pa.string()),
    "start": pa.int64(),
    "end": pa.int64(),
    "barcode": pa.string(),
}
_COMMENT = re.compile(rb"^#.*", re.MULTILINE)
_PADDING = re.compile(rb"(?<![^\t\n]) +| +(?![^\t\r\n])")
_TITLES = re.compile(rb"[^\t]*\t\w*start\t\w*(end|stop)\t", re.IGNORECASE)
# How bgzip starts each block, and the empty block with which it ends a file.
_BGZIP_START = re.compile(rb"\x1f\x8b\x08\x04.{8}BC", re.DOTALL)
_BGZIP_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


class FragmentsFile:
    """One version of a file, of which only the start and the end have been read."""

    def __init__(self, location: Location) -> None:
        if not location.is_file():
            if location.is_dir():
                raise IsADirectoryError(
                    f"Fragments takes a file, but {location.name} is a folder. For Cell Ranger's output, "
                    "write cellpipes.open(folder, peaks=regions, fragments=True)."
                )
            raise location.not_found()
        self._location, self._file, self.name = location, location.file(), location.name
        self.version = self._file.version
        self._require_bgzip_end()
        # The name of the reference's folder, which Cell Ranger gives in the header.
        self.reference = ""
        self._n_header_lines = 0
        with self._opened() as stream:
            while line := stream.readline(_LONGEST_LINE).removeprefix(BOM_UTF8):
                if not (line.startswith(b"#") or line.isspace() or _TITLES.match(line)):
                    break
                self._n_header_lines += 1
                if line.startswith(b"# reference_path="):
                    self.reference = line.decode(errors="replace").strip().rstrip("/").rpartition("/")[2]
        if not line:
            raise ValueError(f"{self.name} holds no fragments.")
        self._n_columns = max(line.count(b"\t") + 1, len(_TYPES))
        if self._parse(line) is None:
            raise self._malformed(self._n_header_lines + 1, line)

    def _require_bgzip_end(self) -> None:
        """A file that was cut between two blocks is valid gzip, so only its last block shows the loss."""
        length = min(self._file.size, len(_BGZIP_END))
        first, last = map(bytes, self._file.read_many([0, self._file.size - length], length))
        if _BGZIP_START.match(first) and last != _BGZIP_END:
            raise ValueError(
                f"{self.name} is truncated: it lacks the empty block with which bgzip ends a file. Download "
                "or copy it again."
            )

    @contextmanager
    def _opened(self) -> Iterator[BufferedIOBase]:
        self._file.check()
        with reading(self.name), self._location.open_decompressed() as stream:
            try:
                yield stream
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise ValueError(
                    f"{self.name} is truncated or corrupt: {error}. Download or copy it again."
                ) from error
        self._file.check()

    def _blocks(self) -> Iterator[bytes]:
        with self._opened() as stream:
            for _ in range(self._n_header_lines):
                stream.readline(_LONGEST_LINE)
            while text := stream.read(BLOCK_BYTES) + stream.readline(_LONGEST_LINE):
                yield text

    def map_blocks(self, function: Callable[[pa.RecordBatch], T]) -> Iterator[T]:
        """Call `function` on threads for each block's `chrom`, `start`, `end` and `barcode`, in order."""

        def work(block: tuple[int, bytes]) -> tuple[int, list[T]]:
            number, text = block
            if (table := self._parse(text)) is None:
                raise self._first_malformed(number, text)
            return len(text), list(map(function, table.to_batches()))

        n_threads = min(usable_cpus(), _MOST_THREADS)
        with (
            closing(map_on_threads(work, enumerate(self._blocks()), n_threads)) as blocks,
            progress_bar(desc=f"reading {self.name}", unit="B", unit_scale=True, delay=2) as bar,
        ):
            for n_bytes, results in blocks:
                raise_if_closed()
                bar.update(n_bytes)
                yield from results

    def barcodes(self) -> Array:
        """Read the whole file, and return its distinct barcodes, sorted."""
        found: set[str] = set()
        for some in self.map_blocks(lambda block: block["barcode"].unique().to_pylist()):
            found.update(some)
        return np.array(sorted(found), object)

    def _parse(self, text: bytes) -> pa.Table | None:
        """Return the fragments in these lines, or None if any line is malformed."""
        if b"#" in text:  # Files that were joined have headers in the middle.
            text = _COMMENT.sub(b"\n", text)
        if b" " in text:  # A padded barcode would be taken for that of an empty droplet.
            text = _PADDING.sub(b"", text) + b"\n"
        names = [*_TYPES, *map(str, range(len(_TYPES), self._n_columns))]
        try:
            table = csv.read_csv(
                pa.py_buffer(text),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
                csv.ParseOptions(delimiter="\t", quote_char=False),
                csv.ConvertOptions(column_types=_TYPES, include_columns=list(_TYPES), null_values=[]),
            )
        except pa.ArrowInvalid:
            return None
        starts, ends = table["start"].to_numpy(), table["end"].to_numpy()
        has_barcodes = pc.min(pc.binary_length(table["barcode"])).as_py() != 0
        return (
            table
            if has_barcodes and np.all((starts >= 0) & (starts < ends) & (ends < POSITION_LIMIT))
            else None
        )

    def _first_malformed(self, block: int, text: bytes) -> ValueError:
        """Halve a block down to its first bad line. Only now are the lines before it counted."""
        number = self._n_header_lines + sum(each.count(b"\n") for each in islice(self._blocks(), block)) + 1
        lines = text.split(b"\n")
        while half := len(lines) // 2:
            if self._parse(b"\n".join([*lines[:half], b""])) is None:
                lines = lines[:half]
            else:
                lines, number = lines[half:], number + half
        return self._malformed(number, lines[0])

    def _malformed(self, number: int, line: bytes) -> ValueError:
        shown = line.rstrip(b"\r\n")[:120].decode(errors="replace")
        alike = f" The lines above it have {self._n_columns} fields." * (number > self._n_header_lines + 1)
        return ValueError(
            f"Line {number} of {self.name} is not a fragment: {shown!r}. It needs a chromosome, two whole "
            f"numbers with 0 <= start < end, and a barcode, with tabs between them.{alike}"
        )
