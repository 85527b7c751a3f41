"""Dense tables of counts in text, as GEO, BD Rhapsody, MERSCOPE, CosMx and Single Cell Portal give them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from cellpipes._errors import check_choice
from cellpipes._io.location import PathOrURL, is_location
from cellpipes._io.urls import hide_signatures


@dataclass(frozen=True)
class CSV:
    """A dense table of counts for `cellpipes.open`, where its names do not show what it holds.

    Parameters
    ----------
    path
        The path or URL of a CSV or TSV file, plain or gzipped.
    rows
        What the table's rows are. By default barcodes, Ensembl ids or the first column's title show it.
    labels
        The titles of columns of numbers that describe the rows, besides the well-known ones. If it is given,
        even as an empty list, all other numbers are taken for counts, whatever they look like.

    Examples
    --------
    >>> import tempfile, pandas as pd, cellpipes
    >>> table = pd.DataFrame({"first": [0, 3, 1], "second": [5, 0, 0]}, ["CD4", "CD8A", "CD19"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table.to_csv(f"{folder}/counts.csv")
    ...     len(cellpipes.open(cellpipes.formats.CSV(f"{folder}/counts.csv", rows="features")))
    2
    """

    path: PathOrURL
    _: KW_ONLY
    rows: Literal["cells", "features"] | None = None
    labels: Sequence[str] | None = None

    def __repr__(self) -> str:
        return hide_signatures(f"CSV(path={self.path!r}, rows={self.rows!r}, labels={self.labels!r})")

    def __post_init__(self) -> None:
        if not is_location(self.path):
            raise TypeError(f"CSV takes the path of a file, not a {type(self.path).__name__}.")
        if self.rows is not None:
            check_choice("rows=", self.rows, "cells", "features")
        if isinstance(self.labels, str):
            raise TypeError(f"labels= takes a list of titles, such as [{self.labels!r}].")
