"""Cells whose batches also hold partners."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._partners.draws import Draw, SameCell
from cellpipes._partners.reading import PairedReader, PartnerSource
from cellpipes._plan.defaults import ReadCost
from cellpipes._plan.seeds import derive_seed
from cellpipes._stages.readers import CellReader
from cellpipes._stages.schema import Schema
from cellpipes._types import Array


class SharedCodes(NamedTuple):
    """How a column of the partners is coded in the batches, where the cells have that column too."""

    # The cells' labels, and then those that only partners have.
    categories: pd.Index
    # The code in the batches for each of the partners' own.
    codes: Array


@dataclass(frozen=True, eq=False)
class Partners:
    """The cells that one call of `pair` or `neighbors` adds."""

    prefix: str
    cells: Selection
    draw: Draw
    # The call, as `print` shows it.
    description: str
    # The columns whose codes differ from the cells'.
    recoded: Mapping[str, SharedCodes] = field(default_factory=dict)
    # The cells as the user gave them, if their features were then matched. Checkpoints describe these.
    given: Selection | None = None

    def source(self) -> PartnerSource:
        cells, reader = self.cells, self.cells.reader
        assert isinstance(reader, CellReader)
        coded = frozenset({"index", *cells.categories})
        new_codes = {key: np.append(shared.codes, -1) for key, shared in self.recoded.items()}
        return PartnerSource(self.prefix, self.draw, reader, cells.rows, coded, new_codes)

    def added_to(self, schema: Schema) -> Schema:
        """Return the schema of the batches with these partners in them."""
        own, prefix, draw = self.cells.schema, f"{self.prefix}_", self.draw
        for key, matrix in own.matrices.items():
            present_key = matrix.origin.present_key or ("mask" if draw.may_lack else None)
            origin = matrix.origin._replace(
                present_key=present_key and prefix + present_key,
                all_present=matrix.origin.all_present and not draw.may_lack,
                prefix=prefix,
                rows_per_cell=draw.k,
            )
            schema = schema.with_matrix(prefix + key, replace(matrix, origin=origin))
        keys = [prefix + key for key in (*own.other_keys, *["mask"] * draw.may_lack)]
        return schema.with_keys(*keys, row_bytes=8 * len(keys) * (draw.k - 1))

    def identity(self) -> str:
        cells = sorted((self.cells if self.given is None else self.given).identity().items())
        return f"{len(self.cells)} cells, {derive_seed(*map(str, cells)):016x}; {self.draw.identity()}"


@dataclass(frozen=True, eq=False)
class PairedSelection(Selection):
    """Draws go by position, so `take` and other changes are for the cells `alone`."""

    partners: tuple[Partners, ...] = ()

    @functools.cached_property
    def reader(self) -> PairedReader:
        assert self.catalog is not None
        assigned = {key: column for key, (_, column) in self.assigned.items()}
        return PairedReader(self.catalog, assigned, [each.source() for each in self.partners])

    @property
    def schema(self) -> Schema:
        return functools.reduce(lambda schema, each: each.added_to(schema), self.partners, super().schema)

    @property
    def can_keep_rows(self) -> bool:
        return alone(self).can_keep_rows

    def read_cost(self, *, before_cache: bool = False) -> ReadCost:
        """Return the cost of the cells' own rows, since only those follow the plan."""
        return alone(self).read_cost(before_cache=before_cache)

    def identity(self) -> dict[str, Any]:
        return {
            **super().identity(),
            **{f"partners {each.prefix}": each.identity() for each in self.partners},
        }


def _own_fields(selection: Selection) -> dict[str, Any]:
    return {each.name: getattr(selection, each.name) for each in fields(Selection) if each.init}


def alone(selection: Selection) -> Selection:
    """Return the cells without their partners."""
    return Selection(**_own_fields(selection)) if isinstance(selection, PairedSelection) else selection


def partners_of(selection: Selection) -> tuple[Partners, ...]:
    return selection.partners if isinstance(selection, PairedSelection) else ()


def owner_of(selection: Selection, key: str) -> Partners | None:
    """Return the partners that bring this key, or None if the cells or a stage do."""
    for partners in partners_of(selection):
        added = partners.added_to(Schema())
        if key in added.matrices or key in added.other_keys:
            return partners
    return None


def with_only(selection: Selection, key: str) -> Selection:
    """Return the cells that bring `key`, with no other matrix. Partners keep their prefix."""
    owner = owner_of(selection, key)
    cells = alone(selection) if owner is None else owner.cells
    assert cells.catalog is not None
    if owner is None:
        return replace(cells, source=cells.catalog.with_only(key))
    narrow = replace(cells, source=cells.catalog.with_only(key.removeprefix(f"{owner.prefix}_")))
    bare = replace(cells, source=cells.catalog.with_only("index"))
    return with_partners(bare, replace(owner, cells=narrow, draw=SameCell(owner.draw.may_lack)))


def with_partners(selection: Selection, partners: Partners) -> PairedSelection:
    return PairedSelection(**_own_fields(selection), partners=(*partners_of(selection), partners))
