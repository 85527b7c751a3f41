"""A modality that a dict takes out of its MuData."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from cellpipes._catalog.obs_columns import read_column
from cellpipes._catalog.pairing import AlignedTable, Pairing, pair_tables
from cellpipes._formats.dataset import NO_MODALITY, Dataset, Modality
from cellpipes._formats.tables import Table
from cellpipes._types import Array


def take_modality(dataset: Dataset, key: str) -> Modality:
    """Give one modality of an item that is not used further, with the global columns that it lacks."""
    modality = dataset.modalities[key]
    if dataset.global_part is not None:
        copies = {
            f"{name}:{column}" for name, own in dataset.modalities.items() for column in own.obs.columns
        }
        known = copies.union(modality.obs.columns)
        if extra := [column for column in dataset.global_part.obs.columns if column not in known]:
            modality.obs = WithGlobalColumns(modality.obs, dataset.global_part.obs, extra)
    return modality


class WithGlobalColumns(Table):
    """A modality's obs, then `extra` columns of the global obs, matched by barcode when first read."""

    def __init__(self, own: Table, global_part: Table, extra: list[str]) -> None:
        self._own, self._shared = own, global_part
        self.name, self.n_rows, self.index_name = own.name, own.n_rows, own.index_name
        self.columns = [*own.columns, *extra]

    def names(self) -> Array:
        return self._own.names()

    def column(self, name: str) -> pd.Series:
        return self._own.column(name) if name in self._own.columns else read_column(self._pairing, name)

    def opened(self) -> AbstractContextManager[object]:
        return self._own.opened()

    @cached_property
    def _pairing(self) -> Pairing:
        """Pair the two tables, with the cells in the modality's order."""
        pairing = pair_tables(self.name, {NO_MODALITY: self._own}, self._shared)
        assert pairing.global_part is not None
        own, listed = pairing.modalities[NO_MODALITY].rows, pairing.global_part.rows
        if own is not None:
            cells = np.argsort(own)
            listed = cells if listed is None else listed[cells]
        return replace(
            pairing,
            modalities={NO_MODALITY: AlignedTable(self._own, None)},
            global_part=AlignedTable(self._shared, listed),
        )
