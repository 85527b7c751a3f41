"""What a table's columns are, without reading all of a long one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cellpipes._formats import nodes
from cellpipes._formats.anndata.stored import StoredModality
from cellpipes._formats.dataset import Modality
from cellpipes._formats.roots import guarded, root_of

# Of a longer column, only this many values are read.
HEAD = 50_000
_EXAMPLES = 3


@dataclass(frozen=True)
class ColumnReport:
    # "labels", "text", or the type of its numbers.
    kind: str
    # For labels: the stored categories, or the distinct strings among those read.
    classes: int | None = None
    examples: tuple[str, ...] = ()


def describe_column(modality: Modality, name: str) -> ColumnReport:
    values = _head(modality, name) if modality.obs.n_rows > HEAD else None
    if values is None:
        values = modality.obs.column(name)
    if values.dtype == "category":
        labels = values.cat.categories
    elif values.dtype.kind in "biufcmM":
        return ColumnReport(str(values.dtype).lower())
    else:
        labels = values.dropna().unique()
        if len(labels) > max(len(values) // 2, _EXAMPLES):  # Names of cells, and not of classes.
            return ColumnReport("text")
    return ColumnReport("labels", len(labels), tuple(str(label) for label in labels[:_EXAMPLES]))


def _is_a_factor_of_r(table: Any, name: str) -> bool:
    node = table[name]
    if nodes.is_group(node):
        return "levels" in node
    return bool(nodes.enum_names(node.dtype)) or nodes.factor_levels(table, name) is not None


def _head(modality: Modality, name: str) -> pd.Series | None:
    """Read the start of a column, or give None for a layout that only the table's own reader knows."""
    if not isinstance(modality, StoredModality):
        return None
    with root_of(modality.container) as root:
        table = root[f"{modality.prefix}obs"]
        node = nodes.child(table, name) if nodes.is_group(table) else None
        if node is None or "categories" in node.attrs or _is_a_factor_of_r(table, name):
            return None
        if nodes.is_group(node) and "codes" in node:
            return pd.Series(nodes.categorical(np.empty(0, np.int8), node["categories"], modality.obs.name))
        if nodes.is_group(node):
            node = nodes.child(node, "values")
        if node is None or len(node.shape) != 1:
            return None
        head = guarded(node)[:HEAD]
    if head.dtype.kind in "biuf":
        return pd.Series(head.astype(head.dtype.newbyteorder("=")))
    return pd.Series([x.decode(errors="replace") if isinstance(x, bytes) else x for x in head.tolist()])
