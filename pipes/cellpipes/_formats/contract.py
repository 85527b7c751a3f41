"""What a format implements: a dataset has modalities, each with a table of cells and some matrices.

Opening a dataset reads only its structure. A matrix is opened when a caller asks for it by name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cellpipes._errors import listing
from cellpipes._formats.graphs import Graphs
from cellpipes._formats.tables import Table, opened_together
from cellpipes._matrix.checks import check_counts
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._types import Array

# The one key in `Dataset.modalities` of an AnnData.
NO_MODALITY = ""
# Enough to tell counts from other values, and quick to read from any matrix.
_SAMPLED_ROWS = 64
_OTHER_PARTS = {
    "obs": "holds columns, which obs= reads.",
    "obsp": "holds graphs, which .neighbors() reads. To load a graph's rows all the same, store it in obsm.",
    "uns": "is not arranged by cell. If this has a row for each cell, store it in obsm.",
    **dict.fromkeys(("var", "varm", "varp"), "has a row for each feature, not for each cell."),
}

# Returns a mask of datasets by features and each cell's row of it, or None if all cells measured all.
ReadMeasured: TypeAlias = Callable[[], tuple[Array, Array] | None]


class OpenOptions(NamedTuple):
    """What a format is told about the source that it opens."""

    # Whether a chunk that may have been lost is read as the fill value, as `missing_chunks="fill"` asks.
    fills_gaps: bool = False
    # A file of a long list must be quick to open, and keep little in memory.
    is_in_long_list: bool = False


DEFAULT_OPTIONS = OpenOptions()


class Element(NamedTuple):
    """A matrix, and the table of its columns: None if they have no names, as in an obsm array."""

    matrix: RowReader
    var: Table | None
    measured: ReadMeasured | None = None
    # Text that a checkpoint must match, where the format can tell one state of the values from another.
    revision: str | None = None


@dataclass(frozen=True)
class Description:
    """What `cellpipes inspect` shows of a matrix."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    # "csr", "csc", "dense", "mtx" or "table".
    encoding: str
    compression: str | None
    stored_values: int
    # A few thousand stored values, as a vector.
    sample: Array
    # True for some columns of a stored matrix. `stored_values` and `sample` are then of the whole.
    is_part: bool = False


class Modality(ABC):
    """An AnnData, or the like in another format. It needs `name`, `obs`, `elements` and `open`."""

    # The file and the group, for error messages.
    name: str
    obs: Table

    @abstractmethod
    def elements(self) -> list[str]:
        """Return the matrices' paths: "X", "layers/NAME", "raw/X" or "obsm/NAME"."""

    @abstractmethod
    def open(self, path: str) -> Element:
        """Open one of `elements()`. Callers go through `open_element`, which checks path and shape."""

    def has(self, path: str) -> bool:
        return path in self.elements()

    def describe(self, path: str) -> Description:
        """Describe one of `elements()`. Override this where opening a matrix converts it."""
        matrix = self.open(path).matrix
        rows = matrix.read(np.arange(min(matrix.shape[0], _SAMPLED_ROWS)))
        if isinstance(rows, RowSpans):
            spans = zip(rows.starts, rows.ends, strict=True)
            sample = np.concatenate([rows.data[:0], *(rows.data[start:end] for start, end in spans)])
        else:
            sample = rows.ravel()
        return Description(
            matrix.shape, matrix.dtype, matrix.encoding, matrix.compression, matrix.stored_values, sample
        )

    def var(self) -> Table | None:
        """Return the features of X and the layers, if they are known."""
        return self.open("X").var if self.has("X") else None

    def graphs(self) -> Graphs | None:
        """Return obsp, if the format has it."""
        return None

    def other_parts(self) -> list[str]:
        """Return what is stored here and is not read, such as "uns", for `repack` to report as left out."""
        return []


@dataclass(frozen=True)
class Dataset:
    """One file, object or dict: what a list stacks."""

    name: str
    modalities: dict[str, Modality]
    # A MuData's global obs, var and obsm.
    global_part: Modality | None = None
    # As in MuData: 0 if the modalities share cells, 1 if they share features, -1 if both.
    axis: int = 0
    # The file format, as `cellpipes inspect` names it.
    format: str = ""

    def __post_init__(self) -> None:
        for part in filter(None, [*self.modalities.values(), self.global_part]):
            check_counts(part.name, cells=part.obs.n_rows)

    @property
    def is_plain(self) -> bool:
        return NO_MODALITY in self.modalities

    def opened(self) -> AbstractContextManager[object]:
        """Keep the dataset's files open within a block, so that many small reads cost less."""
        return opened_together(modality.obs for modality in self.modalities.values())

    def global_matrices(self) -> list[str]:
        """Return a MuData's own obsm, less the masks that it keeps there under the modalities' names."""
        paths = [] if self.global_part is None else self.global_part.elements()
        masks = {f"obsm/{key}" for key in self.modalities}
        return [path for path in paths if path.startswith("obsm/") and path not in masks]


def open_element(modality: Modality, path: str) -> Element:
    """Open a matrix that a user has named, and check its shape against obs and var."""
    if not modality.has(path):
        check_is_matrix_path(path, modality.name)
        there = modality.elements()
        fix = f"Choose with matrices= from: {listing(there)}." if there else "It holds no matrix at all."
        raise KeyError(f"{modality.name} has no {path}. {fix}")
    element = modality.open(path)
    check_shape(element, modality.obs)
    return element


def check_is_matrix_path(path: str, name: str) -> None:
    """Refuse the parts of an AnnData that `matrices=` never reads, whether or not this one has them."""
    kind = path.removeprefix("raw/").partition("/")[0]
    if kind in _OTHER_PARTS:
        raise KeyError(
            f"{path} of {name} cannot be a batch's matrix: {kind} {_OTHER_PARTS[kind]} "
            "Choose with matrices= from X, layers/NAME, raw/X and obsm/NAME."
        )


def check_shape(element: Element, obs: Table) -> None:
    matrix, var = element.matrix, element.var
    check_counts(matrix.name, features=0 if var is None else var.n_rows)
    expected = (obs.n_rows, matrix.shape[1] if var is None else var.n_rows)
    if matrix.shape != expected:
        turned = " It seems to be transposed." if matrix.shape == expected[::-1] else ""
        features = "" if var is None else f" and {var.name} lists {var.n_rows} features"
        raise ValueError(
            f"{matrix.name} has shape {matrix.shape}, but {obs.name} lists {obs.n_rows} cells"
            f"{features}.{turned}"
        )
