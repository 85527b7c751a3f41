"""The catalog of one or more items."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from cellpipes._catalog.catalog import Catalog, Column
from cellpipes._catalog.encoding import encode_column
from cellpipes._catalog.features import Features, name_bytes
from cellpipes._catalog.obs_columns import column_names, stack_all_columns, stack_column
from cellpipes._catalog.options import ObsOptions
from cellpipes._catalog.pairing import Pairing
from cellpipes._errors import choices
from cellpipes._matrix.matrix import Matrix
from cellpipes._types import Array

T = TypeVar("T")
DIGEST_LENGTH = 16


class ByMatrix(Mapping[str, T], Generic[T]):
    """Something about each matrix's features, made on first use."""

    def __init__(self, features: dict[str, Features], make: Callable[[Features], T]) -> None:
        self._features, self._make = features, make
        self._made: dict[str, T] = {}

    def __getitem__(self, key: str) -> T:
        if key not in self._features:
            raise KeyError(f"There is no matrix {key!r}. {choices(key, self._features)}")
        if key not in self._made:
            self._made[key] = self._make(self._features[key])
        return self._made[key]

    def __contains__(self, key: object) -> bool:
        return key in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __reduce__(self) -> tuple[Any, ...]:
        return ByMatrix, (self._features, self._make)


class Collection(Catalog):
    """Items one after another. It keeps their tables and chosen matrices, and nothing else of them."""

    def __init__(
        self,
        options: ObsOptions,
        pairings: list[Pairing],
        elements: dict[str, str],
        matrices: dict[str, Matrix],
        features: dict[str, Features],
        present: dict[str, Array],
    ) -> None:
        self._options, self._pairings, self._elements, self._features = options, pairings, elements, features
        self._fingerprint: dict[str, str] | None = None
        self.n_cells = sum(pairing.n_cells for pairing in pairings)
        self.matrices, self.present = matrices, present
        self.var = ByMatrix(features, Features.var)
        self.measured = ByMatrix(features, Features.measured)
        known = self.obs_names() if options.categories else []
        for name in options.categories:
            if name not in known:
                raise KeyError(f"categories= names {name!r}, which is not a column. {choices(name, known)}")
        self.columns = {key: self._encode(key) for key in options.column_keys}

    def barcodes(self) -> pd.Index:
        return pd.Index(np.concatenate([pairing.barcodes() for pairing in self._pairings]))

    def _stored_names(self) -> list[str]:
        return list(dict.fromkeys(name for pairing in self._pairings for name in column_names(pairing)))

    def obs_names(self) -> list[str]:
        return list(dict.fromkeys([*self._stored_names(), *self._options.column_keys]))

    def obs_series(self, name: str) -> pd.Series:
        if name == self._options.source:
            return self._source().rename(name)
        column = self._options.obs.get(name, name)
        series = stack_column(self._pairings, column)
        if series is None:
            where = self._pairings[0].name + (" or the other items" if len(self._pairings) > 1 else "")
            names = self._stored_names() if name in self._options.obs else self.obs_names()
            raise KeyError(f"There is no obs column {column!r} in {where}. {choices(column, names)}")
        return series.rename(name)

    def _source(self) -> pd.Series:
        names = pd.Index([pairing.name for pairing in self._pairings])
        if not names.is_unique:
            names = pd.Index([f"{name} (item {i})" for i, name in enumerate(names)])
        datasets = np.arange(len(names), dtype=np.min_scalar_type(-len(names)))
        codes = np.repeat(datasets, [pairing.n_cells for pairing in self._pairings])
        return pd.Series(pd.Categorical.from_codes(codes, names))

    def obs_column(self, name: str) -> Column:
        return self.columns[name] if name in self.columns else self._encode(name)

    def _encode(self, name: str) -> Column:
        options = self._options
        categories = options.categories.get(name, options.categories.get(options.obs.get(name, name)))
        return encode_column(self.obs_series(name), name, categories=categories, unknown=options.unknown)

    def obs(self) -> pd.DataFrame:
        stored = stack_all_columns(self._pairings, self._stored_names())
        columns = stored | {key: stored[name] for key, name in self._options.obs.items()}
        if self._options.source is not None:
            columns[self._options.source] = self._source()
        return pd.DataFrame({name: series.array for name, series in columns.items()}, index=self.barcodes())

    def fingerprint(self) -> dict[str, str]:
        if self._fingerprint is None:
            digest = hashlib.sha256()
            for pairing in self._pairings:
                digest.update(name_bytes(pairing.barcodes()))
            described = {"barcodes": f"{self.n_cells} cells, {digest.hexdigest()[:DIGEST_LENGTH]}"}
            for key, features in self._features.items():
                names = features.names()
                mark = "unnamed" if names is None else hashlib.sha256(name_bytes(names)).hexdigest()
                text = f"{self._elements[key]}, {features.width} features, {mark[:DIGEST_LENGTH]}"
                described[f"matrix {key}"] = text
            self._fingerprint = described
        return dict(self._fingerprint)
