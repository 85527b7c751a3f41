"""What `open` knows about the cells, as the layers above see it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cellpipes._matrix.matrix import Matrix
from cellpipes._types import Array


@dataclass(frozen=True)
class Column:
    """An obs column as numbers, one for each cell."""

    # Codes (-1 for missing) or integers of any width, which batches widen to int64; bool; or floats.
    values: Array
    # The label of each code, or None for a numeric column.
    categories: pd.Index | None = None


class Catalog(ABC):
    """The cells of one `open` call. Row `i` of every matrix, mask and column is cell `i`.

    It is picklable, and holds no open file.
    """

    n_cells: int
    # By batch key. A cell that lacks the matrix has a row of zeros.
    matrices: Mapping[str, Matrix]
    # By the matrices' keys. Empty if batches carry no presence masks.
    present: Mapping[str, NDArray[np.bool_]]
    # By the matrices' keys, indexed by feature name. It may load on demand.
    var: Mapping[str, pd.DataFrame]
    # By the matrices' keys: list items by features.
    measured: Mapping[str, NDArray[np.bool_]]
    # By batch key: what `obs=` and `source=` asked for.
    columns: Mapping[str, Column]

    @abstractmethod
    def barcodes(self) -> pd.Index:
        """Give each cell's name."""

    @abstractmethod
    def obs_names(self) -> list[str]:
        """List every name that `obs_series` knows, without reading a column."""

    @abstractmethod
    def obs_series(self, name: str) -> pd.Series:
        """Read one column by batch key, bare name or `modality:name`, with a default index.

        Values keep their precision. An unknown name raises KeyError with the choices.
        """

    @abstractmethod
    def obs_column(self, name: str) -> Column:
        """Encode `obs_series(name)` as a batch would hold it."""

    @abstractmethod
    def obs(self) -> pd.DataFrame:
        """Read all columns, indexed by barcode, less those about which modalities or files conflict."""

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """Describe the barcodes and each matrix's element and features in a few short strings.

        Checkpoints store it, so it depends on no path, storage format or library version.
        """
