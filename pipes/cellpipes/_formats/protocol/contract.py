"""What a format gives: modalities, each of two tables and some matrices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cellpipes._formats.tables import Table
from cellpipes._types import Array, Rows

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import sparray

MatrixLike: TypeAlias = "Matrix | Array | sparray"


class Matrix(ABC):
    """A stored matrix of cells by features, which gives rows on request.

    Several threads read it at once, and workers get it by fork or by pickle. It should therefore keep
    paths, and no open file.

    Attributes
    ----------
    shape, dtype
        Required. The type is bool, an integer or a float.
    is_sparse
        Whether `read` returns scipy sparse matrices, or else numpy arrays.
    chunk_rows
        How many rows are decoded together, however few are asked for; 0 if single rows are cheap. Above 0,
        a loader shuffles runs of rows, and reads many batches at a time.
    row_groups
        In place of `chunk_rows`: the number of rows in each group, for storage that decodes a group from
        its start. A shuffle then takes whole groups, or reads large ones from front to back, in steps that
        all come to one process. Set both where no read can go on from the last: its steps are then longer.
    stored_values
        About how many values are stored. It sizes the shuffle window. If None, the first rows are read.
    compression, layout
        The codec's name, and a word for how the values are stored, for `cellpipes inspect`.
    version
        Text that differs once the values do, such as `File.version`. It lets a later run reuse a cache
        folder without reading the values.
    revision
        The same, but equal in every copy of the data. A checkpoint is refused where it differs.
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    is_sparse: bool = True
    chunk_rows: float = 0
    row_groups: Sequence[int] | Rows | None = None
    stored_values: int | None = None
    compression: str | None = None
    layout: str | None = None
    version: str | None = None
    revision: str | None = None

    @abstractmethod
    def read(self, rows: Rows) -> Array | sparray:
        """Return `rows`, which are at least one, ascending and distinct. The result is never changed."""

    def row_sizes(self, rows: Rows) -> Rows | None:
        """Return about how many values each of `rows` stores, or None for the mean. It sizes buffers."""
        return None


@dataclass(frozen=True)
class Modality:
    """Cells by features, as in an AnnData.

    Attributes
    ----------
    obs, var
        A DataFrame indexed by barcode or feature name, or a `Table`, which is read only as needed.
    matrices
        `"X"`, `"layers/NAME"` or `"obsm/NAME"` to a `Matrix`, a numpy array or a scipy sparse matrix, or to
        a function with no arguments that returns one. A function runs only if its matrix is asked for.
    measured
        For data merged from datasets that measured different features: a picklable function that returns a
        bool array of datasets by features, and each cell's row of it. It may return None for no such array.
    unread
        The names of what else is stored, such as graphs, for `cellpipes repack` to report as left out.
    """

    obs: Table | pd.DataFrame
    var: Table | pd.DataFrame
    matrices: Mapping[str, MatrixLike | Callable[[], MatrixLike]]
    measured: Callable[[], tuple[Array, Array] | None] | None = None
    unread: Sequence[str] = ()
