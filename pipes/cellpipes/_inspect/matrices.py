"""What a modality's matrices are, from their headers and a sample of their values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellpipes._formats import nodes
from cellpipes._formats.anndata.stored import StoredModality
from cellpipes._formats.dataset import Modality
from cellpipes._formats.detect import open_container
from cellpipes._formats.mtx.folder import MATRIX_FILE
from cellpipes._formats.mtx.matrix import describe_mtx
from cellpipes._formats.roots import root_of
from cellpipes._formats.stored_matrices import Description
from cellpipes._formats.stored_tables import open_table
from cellpipes._formats.tenx import TenxModality
from cellpipes._io.location import Location
from cellpipes._matrix.convert import Entries, convert_limit
from cellpipes._types import Array

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class MatrixReport:
    shape: tuple[int, int]
    dtype: str
    # "csr", "csc", "dense", "mtx" or "table".
    layout: str
    compression: str | None
    # None where several modalities are parts of one stored matrix.
    stored_values: int | None
    # Of a sample: "counts", "binary", "non-negative", "signed" or "empty".
    values: str
    # Whether it is not stored by cell, and is too large to convert in memory.
    needs_repack: bool


def describe(modality: Modality, path: str, location: Location) -> MatrixReport:
    """Describe one of the modality's elements, converting nothing."""
    if isinstance(modality, TenxModality):
        whole = _report(_describe_tenx(modality, location))
        if modality._features is None:
            return whole
        return replace(whole, shape=(whole.shape[0], len(modality._features)), stored_values=None)
    assert isinstance(modality, StoredModality)
    stored = modality.locate(path)
    assert stored is not None
    with root_of(modality.container) as root:
        if not nodes.is_group(root[stored.rpartition("/")[0]] if "/" in stored else root):
            # A field of a compound array, which only small files of anndata 0.6 have.
            matrix = modality.element(path).matrix
            sample = np.asarray(matrix.read(np.arange(min(matrix.shape[0], _SAMPLED_ROWS)))).ravel()
            return _report(
                Description(matrix.shape, matrix.dtype, "dense", None, matrix.stored_values, sample)
            )
        if is_table(root[stored]):
            return _report(_describe_table(modality, stored))
        return _report(modality.container.describe(stored, root=root))


def is_table(node: Any) -> bool:
    if not nodes.is_group(node):
        return bool(node.dtype.names)
    return "_index" in node.attrs or nodes.text_attribute(node, "encoding-type") == "dataframe"


def _describe_table(modality: StoredModality, stored: str) -> Description:
    table = open_table(modality.container, stored)
    shape = (table.n_rows, len(table.columns))
    sample = np.empty(0)
    if table.columns:
        first = table.column(table.columns[0]).dropna()
        if first.dtype.kind not in "biuf":
            raise TypeError("it is a table that does not hold numbers alone.")
        sample = np.asarray(first)
    return Description(shape, sample.dtype, "table", None, shape[0] * shape[1], sample)


def _describe_tenx(modality: TenxModality, location: Location) -> Description:
    container = open_container(location)
    if container is not None:
        return container.describe(modality.obs.name.removeprefix(f"{container.name}:"), tenx=True)
    if location.is_dir():
        location = next(file for file in location.children() if MATRIX_FILE.fullmatch(file.basename))
    return describe_mtx(location, transpose=True)


def _report(found: Description) -> MatrixReport:
    entries = Entries("", "", found.shape, found.dtype, found.stored_values, list, found.encoding, None)
    return MatrixReport(
        shape=(int(found.shape[0]), int(found.shape[1])),
        dtype=found.dtype.name,
        layout=found.encoding,
        compression=found.compression,
        stored_values=int(found.stored_values),
        values=_kind_of(found.sample),
        needs_repack=found.encoding in ("csc", "mtx") and bool(entries.converted_bytes > convert_limit()),
    )


def _kind_of(sample: Array) -> str:
    values = sample[np.isfinite(sample)].astype(np.float64)
    if not values.any():
        return "empty"
    if values.min() < 0:
        return "signed"
    if (values % 1).any():
        return "non-negative"
    return "binary" if values.max() == 1 else "counts"
