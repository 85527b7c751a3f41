"""A catalog with other matrices for the same cells: narrowed, or cached."""

import copy
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cellpipes._catalog.catalog import Catalog, Column
from cellpipes._matrix.matrix import Matrix


class Narrowing(NamedTuple):
    """The features that a matrix has kept."""

    var: pd.DataFrame
    measured: NDArray[np.bool_]
    # Tells this choice from others in a checkpoint.
    digest: str


class DerivedCatalog(Catalog):
    """The tables of `base`, with some of its matrices replaced."""

    def __init__(
        self, base: Catalog, matrices: Mapping[str, Matrix], narrowed: Mapping[str, Narrowing]
    ) -> None:
        # Without its matrices, so that those which are replaced can be freed.
        self._base, self._narrowed = copy.copy(base), narrowed
        self._base.matrices = {}
        self.n_cells, self.present, self.columns = base.n_cells, base.present, base.columns
        self.matrices = {**base.matrices, **matrices}
        tables: Any = base.var, base.measured
        self.var = ChainMap({key: kept.var for key, kept in narrowed.items()}, tables[0])
        self.measured = ChainMap({key: kept.measured for key, kept in narrowed.items()}, tables[1])

    def barcodes(self) -> pd.Index:
        return self._base.barcodes()

    def obs_names(self) -> list[str]:
        return self._base.obs_names()

    def obs_series(self, name: str) -> pd.Series:
        return self._base.obs_series(name)

    def obs_column(self, name: str) -> Column:
        return self._base.obs_column(name)

    def obs(self) -> pd.DataFrame:
        return self._base.obs()

    def fingerprint(self) -> dict[str, str]:
        described = self._base.fingerprint()
        for key, kept in self._narrowed.items():
            described[f"matrix {key}"] += f"; {len(kept.var)} selected, {kept.digest}"
        return described
