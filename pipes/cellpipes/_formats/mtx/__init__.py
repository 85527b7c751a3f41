"""Matrix Market folders, as Cell Ranger, STARsolo, kallisto, alevin-fry, Parse and GEO leave them."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

from cellpipes._errors import check_choice
from cellpipes._io.location import PathOrURL, is_location
from cellpipes._io.urls import hide_signatures


@dataclass(frozen=True)
class MatrixMarket:
    """A Matrix Market file for `cellpipes.open`, with what its folder does not make clear.

    Parameters
    ----------
    matrix
        The path or URL of the file, plain or gzipped.
    barcodes, features
        Those of its lists. By default they are found beside it. With no list of barcodes, the cells are
        named by their row numbers.
    rows
        What the file's rows are. By default the lengths of the lists show it. A square matrix needs
        this, unless the file shows which pipeline wrote it.

    Examples
    --------
    >>> import tempfile, numpy as np, pandas as pd, scipy.sparse, cellpipes
    >>> from pathlib import Path
    >>> from scipy.io import mmwrite
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     counts, genes = Path(folder, "counts.mtx"), Path(folder, "names.txt")
    ...     mmwrite(counts, scipy.sparse.coo_matrix(np.float32([[0, 2], [1, 0]])))
    ...     pd.Series(["CD3E", "CD19"]).to_csv(genes, header=False, index=False)
    ...     cells = cellpipes.open(cellpipes.formats.MatrixMarket(counts, features=genes, rows="features"))
    ...     cells.fetch([0])["rna"].to_dense().tolist()
    [[0.0, 1.0]]
    """

    matrix: PathOrURL
    _: KW_ONLY
    barcodes: "PathOrURL | None" = None
    features: "PathOrURL | None" = None
    rows: Literal["cells", "features"] | None = None

    def __repr__(self) -> str:
        arguments = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
        return hide_signatures(f"MatrixMarket({arguments})")

    def __post_init__(self) -> None:
        if self.rows is not None:
            check_choice("rows=", self.rows, "cells", "features")
        for name in ("barcodes", "features"):
            if (path := getattr(self, name)) is not None and not is_location(path):
                raise TypeError(f"{name}= takes the path of a file, not a {type(path).__name__}.")
