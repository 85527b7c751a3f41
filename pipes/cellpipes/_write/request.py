"""What `to_anndata` or `write` is asked for: which batch key goes where, and what is known of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cellpipes._catalog.open import Address, Names
from cellpipes._errors import listing
from cellpipes._formats.contract import NO_MODALITY
from cellpipes._formats.tables import as_names
from cellpipes._obs.results import decode, writable_names
from cellpipes._partners.reading import batch_categories, owners
from cellpipes._stages.schema import MatrixSchema
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.feature_order import with_order_checked
from cellpipes._torch.nodes import flatten, schema_of
from cellpipes._types import Array
from cellpipes._write.elements import storable
from cellpipes._write.once import EachCellOnce


class Features(NamedTuple):
    """A modality's var, with the varm and the obs columns that tell what each cell measured."""

    var: pd.DataFrame
    varm: dict[str, Array]
    columns: dict[str, Array]


class Request:
    def __init__(
        self, pipe: IterDataPipe[Any], method: str, X: str | None, layers: Names, obsm: Names, obs: Names
    ) -> None:
        self.once, self.schema = EachCellOnce(pipe, method), schema_of(pipe)
        self.cells = self.once.selection
        if not isinstance(X, str | None):
            raise TypeError(f"X= takes one key of the batches, not a {type(X).__name__}.")
        # The batch key of each new obs column, and of each matrix.
        self.columns = _by_name(obs, "obs")
        self.keys = {} if X is None else {Address(NO_MODALITY, "X"): X}
        for kind, names in (("layers", layers), ("obsm", obsm)):
            self.keys |= {
                Address(NO_MODALITY, f"{kind}/{name}"): key for name, key in _by_name(names, kind).items()
            }
        if not self.keys and not self.columns:
            self.keys = self._own_matrices()
            if not self.keys:
                raise ValueError(f'The pipe has no known matrix. Name its keys, as in .{method}(obsm="z").')
        named = [key for at, key in self.keys.items() if not at.path.startswith("obsm/")]
        known = [key for key in named if key in self.schema.matrices]
        for key in named if known else ():
            pipe = with_order_checked(pipe, key, method, like=None if key in known else known[0])
        self.once.stages = flatten(pipe)[1]

    def _own_matrices(self) -> dict[Address, str]:
        """Place the pipe's matrices. A modality's first is its X, and others with its features are layers."""
        pairings = self.cells.catalog.pairings if self.cells.catalog else []
        stored = {name for pairing in pairings for name in pairing.modalities}
        matrices = {key: each for key, each in self.schema.matrices.items() if not each.origin.prefix}
        placed: dict[Address, str] = {}
        firsts: dict[str, MatrixSchema] = {}
        for name, (key, matrix) in zip(writable_names(matrices), matrices.items(), strict=True):
            alike = [own for own, first in firsts.items() if self._have_same_axes(first, matrix)]
            # The modality that a stage has made it from, or the plain AnnData that holds it.
            mask = matrix.origin.present_key
            home = next((own for own, first in firsts.items() if first.origin.present_key == mask), None)
            if key in stored or (_has_names(matrix) and not alike and home is None):
                firsts[name], address = matrix, Address(name, "X")
            elif _has_names(matrix) and alike:
                address = Address(alike[0], f"layers/{name}")
            else:
                address = Address(home, f"obsm/{name}")
            placed[address] = key
        return placed

    def _have_same_axes(self, one: MatrixSchema, other: MatrixSchema) -> bool:
        has_same_cells = np.array_equal(self.present(one), self.present(other))
        return has_same_cells and one.var().index.equals(other.var().index)

    @property
    def modalities(self) -> dict[str, MatrixSchema]:
        """Each one's X. There are none if keys were named."""
        firsts = {at.modality: key for at, key in self.keys.items() if at.modality and at.path == "X"}
        return {name: self.schema.matrices[key] for name, key in firsts.items()}

    def drop_modality(self) -> None:
        """Place everything in one AnnData."""
        if len(names := list(self.modalities)) > 1:
            raise ValueError(
                f"An AnnData holds one modality, and the pipe has {listing(names)}. Name one, as in "
                f"X={names[0]!r}, or write them all to an .h5mu."
            )
        self.keys = {Address(NO_MODALITY, at.path): key for at, key in self.keys.items()}

    def present(self, matrix: MatrixSchema) -> Array:
        """Return whether each cell has the matrix."""
        origin, catalog = matrix.origin, self.cells.catalog
        if origin.all_present or origin.prefix or catalog is None:
            return np.ones(len(self.cells), bool)
        return np.asarray(self.cells.pick(catalog.present[origin.masked_key]))

    def presence_columns(self) -> dict[str, Array]:
        """Return the masks that tell the cells which lack a matrix from those which measured zeros."""
        known = filter(None, map(self.schema.matrices.get, self.keys.values()))
        masks = {str(matrix.origin.present_key): self.present(matrix) for matrix in known}
        return {name: mask for name, mask in masks.items() if not mask.all()}

    def features(self, modality: str, widths: Mapping[str, int]) -> Features:
        """Return those of X and the layers.

        A `.map` may have changed a matrix, so it keeps its features only if it has kept its width.
        """
        keys = [
            key for (own, path), key in self.keys.items() if own == modality and not path.startswith("obsm/")
        ]
        matrices = {key: self.schema.matrices[key] for key in keys if key in self.schema.matrices}
        known = {
            key: each for key, each in matrices.items() if each.width == widths[key] and _has_names(each)
        }
        unnamed = pd.DataFrame(index=range(widths[keys[0]] if keys else 0))
        var, *others = [matrix.var() for matrix in known.values()] or [unnamed]
        if any(widths[key] != len(var) for key in keys) or not all(var.index.equals(o.index) for o in others):
            raise ValueError(
                f"X and the layers share one var, but {listing(keys)} differ in their features. Put the "
                "others in obsm=, or give them the same .select()."
            )
        columns = {
            name: storable(own) for name, (_, own) in zip(writable_names(var), var.items(), strict=True)
        }
        var = pd.DataFrame(columns, pd.Index(as_names(var.index), dtype=object))
        for key, matrix in known.items():
            if matrix.has_gaps() and not matrix.origin.prefix:
                patterns = matrix.pattern_runs(key).at(self.cells.rows_at(np.arange(len(self.cells))))
                varm = {"measured": np.array(matrix.measured().patterns.T)}
                return Features(var, varm, {"measured_column": patterns})
        return Features(var, {}, {})

    def decoded(self, key: str, values: Array) -> Any:
        """Return labels in place of the codes of a column, and any other values as they are."""
        categories = batch_categories(self.cells)
        return decode(categories, key, values) if key in categories and values.dtype.kind in "iu" else values

    def sources(self) -> list[str]:
        catalogs = filter(None, (cells.catalog for cells, _ in owners(self.cells)))
        return [path for catalog in catalogs for pairing in catalog.pairings for path in pairing.paths]


def _by_name(names: Names | None, option: str) -> dict[str, str]:
    """Return the batch key of each name, with the names as a file can hold them."""
    listed = [names] if isinstance(names, str) else () if names is None else names
    pairs = list(listed.items() if hasattr(listed, "items") else ((key, key) for key in listed))
    if not all(isinstance(name, str) and isinstance(key, str) and name.strip(".") for name, key in pairs):
        raise TypeError(
            f'{option}= takes keys of the batches, as in {option}="z" or {option}={{"name": "z"}}. To add '
            "values that you already have, call cells.assign(name=values) before .batch()."
        )
    keys = dict(pairs)
    return dict(zip(writable_names(keys), keys.values(), strict=True))


def _has_names(matrix: MatrixSchema) -> bool:
    return matrix.var().index.dtype.kind not in "iu"
