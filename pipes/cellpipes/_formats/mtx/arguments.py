"""What a user says of a Matrix Market file where its name and shape leave doubt."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Literal


@dataclass(frozen=True)
class MatrixMarket:
    """A Matrix Market file for `cellpipes.open`, with what its folder does not make clear.

    Parameters
    ----------
    matrix
        The path or URL of the file, plain or gzipped.
    barcodes, features
        Those of its lists. By default they are found beside it.
    rows
        What the file's rows are. By default the lengths of the lists show it.
    """

    matrix: str | os.PathLike[str]
    _: KW_ONLY
    barcodes: str | os.PathLike[str] | None = None
    features: str | os.PathLike[str] | None = None
    rows: Literal["cells", "features"] | None = None

    def __post_init__(self) -> None:
        if self.rows not in (None, "cells", "features"):
            raise ValueError(f'rows= must be "cells" or "features", not {self.rows!r}.')
        for name in ("barcodes", "features"):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise TypeError(f"{name}= takes the path of a file, not a {type(path).__name__}.")
