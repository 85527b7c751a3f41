"""What every format offers: an item is modalities, each with a table of cells and some matrices."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.anndata.matrices import as_matrix
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._matrix.matrix import Matrix

# The key of a plain AnnData in `Item.modalities`.
NO_MODALITY = ""
_OTHER_PARTS = {
    "obs": "holds columns, which obs= reads.",
    "obsp": "holds graphs of cells by cells. To load a graph's rows all the same, store it in obsm.",
    "uns": "is not arranged by cell. If this has a row for each cell, store it in obsm.",
    **dict.fromkeys(("var", "varm", "varp"), "has a row for each feature, not for each cell."),
}


class Element(NamedTuple):
    """A matrix, and the table of its columns: None if they have no names, as in an obsm array."""

    matrix: Matrix
    var: Table | None


class Modality(ABC):
    """An AnnData, or the like in another format."""

    # The file and the group, for error messages.
    name: str
    obs: Table

    @abstractmethod
    def elements(self) -> list[str]:
        """List the matrices, as "X", "layers/counts", "raw/X" or "obsm/protein", without reading them."""

    @abstractmethod
    def _open(self, path: str) -> Element:
        """Open one of `elements()`."""

    def has(self, path: str) -> bool:
        return path in self.elements()

    def opened(self) -> AbstractContextManager[object]:
        """Keep the file open within a block, so that many small reads cost less."""
        return nullcontext()

    def element(self, path: str) -> Element:
        """Open a matrix, and check its shape against obs and var."""
        if not self.has(path):
            check_is_matrix_path(path, self.name)
            there = self.elements()
            fix = f"Choose with matrices= from: {listing(there)}." if there else "It holds no matrix at all."
            raise KeyError(f"{self.name} has no {path}. {fix}")
        element = self._open(path)
        check_shape(element, self.obs)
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
    matrix, var = element
    expected = (obs.n_rows, matrix.shape[1] if var is None else var.n_rows)
    if matrix.shape != expected:
        turned = " It seems to be transposed." if matrix.shape == expected[::-1] else ""
        features = "" if var is None else f" and {var.name} lists {var.n_rows} features"
        raise ValueError(
            f"{matrix.name} has shape {matrix.shape}, but {obs.name} lists {obs.n_rows} cells"
            f"{features}.{turned}"
        )


@dataclass(frozen=True)
class Dataset:
    """One file, object or dict: what a list stacks."""

    name: str
    modalities: dict[str, Modality]
    # A MuData's global obs and obsm.
    global_part: Modality | None = None
    # As in MuData: 0 if the modalities share cells, 1 if they share features, -1 if both.
    axis: int = 0

    @property
    def is_plain(self) -> bool:
        return NO_MODALITY in self.modalities

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep the item's files open within a block."""
        with ExitStack() as files:
            for modality in self.modalities.values():
                files.enter_context(modality.opened())
            yield


def frame_element(frame: pd.DataFrame, name: str) -> Element:
    """Turn a DataFrame in obsm into a matrix whose features are its columns."""
    kinds = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes]
    if others := [column for column, kind in zip(frame, kinds, strict=True) if kind.kind not in "biuf"]:
        raise TypeError(f"{name} is not a matrix: these columns are not numbers: {listing(others)}.")
    dtype = np.result_type(*set(kinds)) if kinds else np.dtype(np.float32)
    if frame.isna().any(axis=None):
        values = frame.to_numpy(np.result_type(dtype, np.float32), na_value=np.nan)
    else:
        values = frame.to_numpy(dtype)
    var = FrameTable(pd.DataFrame(index=frame.columns), f"{name} columns")
    return Element(as_matrix(np.ascontiguousarray(values), name), var)


def global_matrices(dataset: Dataset) -> list[str]:
    """List a MuData's own obsm, less the masks that it keeps there under the modalities' names."""
    paths = [] if dataset.global_part is None else dataset.global_part.elements()
    return [path for path in paths if path.startswith("obsm/") and path[5:] not in dataset.modalities]
