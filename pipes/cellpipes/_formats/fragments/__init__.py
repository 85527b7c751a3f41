"""Fragments files of ATAC-seq, counted into regions. This module describes one, and so imports no pyarrow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from cellpipes._imports import pd, require
from cellpipes._io.location import Location, PathOrURL, is_location

_WAYS = ("cut_sites", "fragment", "paired-insertion")


@dataclass(frozen=True, eq=False, repr=False)
class Fragments:
    """A fragments file for `cellpipes.open`, counted into regions. It needs the extra `fragments`.

    The matrix is `atac`. `obs` has each cell's `n_fragments`, and its `share_in_regions`, which is the share
    of them that add to some region. The file is counted once, when one of these values is first needed.

    Parameters
    ----------
    path
        The path or URL of the file, plain or gzipped, in any order. Each line is one fragment: its
        chromosome, start, end and barcode, with tabs between them. Further columns are ignored.
    regions
        A DataFrame with `chrom`, `start` and `end`, the path of a BED file, or names such as
        `"chr1:100-600"`. They may overlap.
    barcodes
        The cells, in order. In a dict, the default is those of the other modalities. Otherwise it is all
        barcodes of the file, sorted, which include empty droplets; `open` then reads the file to list them.
    count
        What a fragment adds to a region. `"cut_sites"` adds 1 for its `start` and 1 for its `end`, where
        they lie in the region, as Cell Ranger does. `"fragment"` adds 1 if it overlaps the region, and
        `"paired-insertion"` adds 1 if its first or its last base lies there, as SnapATAC2 does.

    Examples
    --------
    >>> import pathlib, tempfile, cellpipes
    >>> from cellpipes.formats import Fragments
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "fragments.tsv")
    ...     _ = path.write_text("chr1\\t120\\t180\\tAAAC-1\\nchr1\\t550\\t720\\tAAAG-1\\n")
    ...     cells = cellpipes.open(Fragments(path, ["chr1:100-600", "chr1:700-900"]))
    ...     next(iter(cells.batch().densify()))["atac"].tolist()
    [[2.0, 0.0], [1.0, 1.0]]
    """

    path: PathOrURL
    regions: pd.DataFrame | PathOrURL | Iterable[str]
    _: KW_ONLY
    barcodes: Iterable[str] | None = None
    count: Literal["cut_sites", "fragment", "paired-insertion"] = "cut_sites"

    def __repr__(self) -> str:
        return f"Fragments({Location(self.path).name!r}, ..., count={self.count!r})"

    def __post_init__(self) -> None:
        require_pyarrow()
        if not is_location(self.path):
            raise TypeError(
                f"Fragments takes the path of one file, not a {type(self.path).__name__}. To stack samples, "
                "give cellpipes.open a list with a Fragments for each."
            )
        if self.count not in _WAYS:
            raise ValueError(f"count= must be one of {', '.join(map(repr, _WAYS))}, not {self.count!r}.")


def require_pyarrow() -> None:
    require("pyarrow.csv", "fragments", "Counting fragments")
