"""`Batches.pair`: the pool from which each cell draws, and partners' features and labels matched by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._errors import listing, warn
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._partners.kernels import draw_below
from cellpipes._partners.reading import (
    Draw,
    Partners,
    add_partners,
    alone,
    partners_of,
    source_of,
)
from cellpipes._plan.batching import count_members, sort_by_group
from cellpipes._plan.seeds import digest, permutation, position_dtype
from cellpipes._stages.readers import CellReader
from cellpipes._stages.schema import Schema
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import StageNode, schema_of
from cellpipes._types import Array, Rows

_MOST_NAMED = 5


class _Pools(NamedTuple):
    # Each cell's pool, or -1 if it has none.
    pool_of: Array
    # The positions of the partners, pool after pool, and the number in each pool.
    members: Array
    sizes: Array


def pair(
    pipe: IterDataPipe[Any], partners: object, on: object, fallback: object, fixed: bool, prefix: str
) -> StageNode:
    source, theirs = source_of(pipe, "pair", prefix), _selection_of(partners)
    cells, columns = source.selection, _as_names(on, "on")
    # Partners on the host go with any cells, since a batch's rows are sent to the cells' device.
    if (held_on := _device_of(theirs)) not in (None, _device_of(cells)):
        raise ValueError(
            f"The partners are cached on {held_on}, and the pipe's own cells are not. Cache both there, or "
            f'keep the partners on the host and add .to("{held_on}") to the pipe.'
        )
    pools, problem = _match(cells, theirs, columns)
    looser = None if fallback is None else _as_names(fallback, "fallback")
    if looser is not None and problem:
        if (pools.pool_of < 0).all():
            warn(f"No partner agrees with any cell in {columns}, so all use the fallback.")
        second, problem = _match(cells, theirs, looser, among=pools.pool_of < 0)
        pools = _Pools(
            np.where(pools.pool_of < 0, second.pool_of.astype(np.int32) + len(pools.sizes), pools.pool_of),
            np.concatenate([pools.members, second.members]),
            np.concatenate([pools.sizes, second.sizes]),
        )
    if problem:
        raise ValueError(problem)
    matched, recoded = _match_features(cells, theirs, schema_of(pipe)), _match_codes(cells, theirs)
    options = [f"{len(theirs):,} cells", f"on={columns}", *[f"fallback={looser}"] * (looser is not None)]
    description = f"pair({', '.join([*options, *['fixed=True'] * bool(fixed), f'prefix={prefix!r}'])})"
    description += f", with partners cached {theirs.cached_where}" * (theirs.cached_where is not None)
    draw = _FixedFromPool(pools, prefix) if fixed else _FromPool(pools)
    return add_partners(pipe, source, Partners(prefix, matched, draw, description, recoded, given=theirs))


class _FromPool(Draw):
    """A cell draws from its pool, with replacement."""

    def __init__(self, pools: _Pools) -> None:
        super().__init__()
        self._pools, self._starts = pools, np.cumsum(pools.sizes) - pools.sizes

    def __call__(self, cells: Rows, seeds: Array, pipe_seed: int) -> Rows:
        pools, places = self._pools.pool_of.take(cells), np.empty(len(cells), np.int64)
        draw_below(seeds, self._pools.sizes.take(pools), places)
        return np.asarray(self._pools.members.take(self._starts.take(pools) + places), np.int64)

    def identity(self) -> str:
        return f"pools {' '.join(map(digest, self._pools))}"


class _FixedFromPool(_FromPool):
    """A cell keeps one partner in all epochs. A pool's members are dealt out in turn, in a random order."""

    def __init__(self, pools: _Pools, prefix: str) -> None:
        super().__init__(pools)
        positions = np.arange(len(pools.pool_of), dtype=position_dtype(len(pools.pool_of)))
        cells, counts = sort_by_group(positions, pools.pool_of, len(pools.sizes))
        # Each cell's number among those of its pool.
        self._prefix, self._turns = prefix, np.empty_like(cells)
        self._turns[cells] = positions - np.repeat((np.cumsum(counts) - counts).astype(cells.dtype), counts)
        # A checkpoint may bring another seed, so the order is found when a batch tells it.
        self._shuffled: tuple[int, Array] | None = None

    def __call__(self, cells: Rows, seeds: Array, pipe_seed: int) -> Rows:
        (pool_of, members, sizes), shuffled = self._pools, self._shuffled
        if shuffled is None or shuffled[0] != pipe_seed:
            order = permutation(len(members), "fixed partners", self._prefix, pipe_seed)
            pools = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
            shuffled = self._shuffled = pipe_seed, members[sort_by_group(order, pools, len(sizes))[0]]
        pools = pool_of.take(cells)
        places = self._turns.take(cells) % sizes.take(pools)
        return np.asarray(shuffled[1].take(self._starts.take(pools) + places), np.int64)

    def identity(self) -> str:
        return f"fixed {super().identity()}"


def _selection_of(partners: Any) -> Selection:
    selection = getattr(partners, "_selection", None)
    if not isinstance(selection, Selection):
        raise TypeError(
            f".pair() takes the partners as Cells, such as screen.subset(...), not {type(partners).__name__}."
        )
    if partners._order is not None:
        raise ValueError(
            f".pair() draws evenly from the partners, so remove their .{partners._order.kind}()."
        )
    return derive.with_matrices(selection, "pair")


def _device_of(selection: Selection) -> torch.device | None:
    assert isinstance(selection.reader, CellReader)
    return selection.reader.device


def _as_names(columns: object, argument: str) -> list[str]:
    names = [columns] if isinstance(columns, str) else columns
    if not isinstance(names, Sequence | pd.Index) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{argument}= takes names of obs columns, or [] for any partner, not a {type(columns).__name__}. "
            "Add values of your own with .assign()."
        )
    return list(dict.fromkeys(names))


def _groups(cells: Selection, columns: list[str]) -> tuple[Array, tuple[str, ...], pd.DataFrame]:
    """Return each cell's group, and each group's name and labels."""
    codes, names = cells.groups(columns)
    example = np.zeros(len(names), np.int64)
    example[codes] = np.arange(len(codes), dtype=position_dtype(len(codes)))
    few = cells.take(example)
    return codes, names, pd.DataFrame({name: few.series(name) for name in columns})


def _match(
    cells: Selection, partners: Selection, columns: list[str], among: Array | None = None
) -> tuple[_Pools, str | None]:
    """Return the pools, and what to say if a cell has none. `among` masks the cells that need one."""
    everyone = np.arange(len(partners), dtype=position_dtype(len(partners)))
    if not len(partners):
        raise ValueError("There are no partners to draw from. Check the query or mask of their .subset().")
    if not columns:
        return _Pools(np.zeros(len(cells), np.int8), everyone, np.array([len(partners)])), None
    codes, names, labels = _groups(cells, columns)
    try:
        their_codes, their_names, their_labels = _groups(partners, columns)
    except KeyError as error:
        error.add_note("The partners need each column of on= too.")
        raise
    # Labels are compared, not codes, since the partners may come from other files.
    numbers = pd.DataFrame({name: _number_labels(their_labels[name], labels[name]) for name in columns})
    pool_of_group = numbers.groupby(columns, sort=False).ngroup().to_numpy()[len(their_names) :]
    # Two cells whose labels are unknown are not known to agree.
    is_missing = labels.isna()
    is_lost = (pool_of_group >= len(their_names)) | is_missing.to_numpy().any(axis=1)
    pool_of = np.where(is_lost, -1, pool_of_group).astype(their_codes.dtype)[codes]
    pools = _Pools(pool_of, *sort_by_group(everyone, their_codes, len(their_names)))
    sizes = count_members(None, codes if among is None else codes[among], len(names))
    if not len(lost := np.flatnonzero(is_lost & (sizes > 0))):
        return pools, None
    advice = "Add partners, give fewer columns as on= or fallback=, or leave these cells out with .subset()."
    if gaps := [name for name in columns if is_missing[name].iloc[lost].any()]:
        advice += (
            " A missing label matches nothing. To keep the cells that have labels, take "
            f"cells.subset(cells.obs[{gaps}].notna().all(axis=1))."
        )
    return pools, (
        f"{sizes[lost].sum():,} cells have no partner that agrees in {columns}. Their groups are: "
        f"{_listing([names[group] for group in lost])}. The partners have: {_listing(their_names)}. "
        f"{advice}"
    )


def _number_labels(first: pd.Series | pd.Index, second: pd.Series | pd.Index) -> Array:
    """Give equal labels one number, in order of appearance in `first` and then `second`. Missing is -1."""
    parts = [pd.Series(labels.astype(object).to_numpy(), dtype=object) for labels in (first, second)]
    if all(pd.api.types.infer_dtype(part) == "floating" for part in parts):
        # A dose of 0.1 is one label, whether it was stored as float32 or float64. Whole numbers may be ids.
        wide = [part.to_numpy(np.float64, na_value=np.nan) for part in parts]
        with np.errstate(over="ignore"):
            rounded = [np.where(each == np.floor(each), each, each.astype(np.float32)) for each in wide]
        pairs = list(zip(wide, rounded, strict=True))
        is_narrow = any(np.array_equal(*both, equal_nan=True) for both in pairs)
        if is_narrow and all(len(np.unique(a)) == len(np.unique(b)) for a, b in pairs):
            parts = list(map(pd.Series, rounded))
    return np.asarray(pd.factorize(pd.concat(parts, ignore_index=True))[0])


def _listing(names: Sequence[str]) -> str:
    more = f"; and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return "; ".join(names[:_MOST_NAMED]) + more


def _match_codes(cells: Selection, partners: Selection) -> dict[str, tuple[pd.Index, Array]]:
    """Return new codes for the partners' columns, where the cells have the column with other codes."""
    own, other, recoded = cells.categories, partners.categories, {}
    for earlier in partners_of(cells):  # Their labels have taken the next codes.
        own |= {name: labels for name, (labels, _) in earlier.recoded.items()}
    for name in sorted({*alone(cells).schema.other_keys} & {*partners.schema.other_keys}):
        if (name in own) != (name in other):
            coded, plain = ("cells", "partners") if name in own else ("partners", "cells")
            raise ValueError(
                f"The column {name!r} holds codes of labels for the {coded}, and plain numbers for the "
                f"{plain}. Open both with the same categories=, or give one of the columns another key."
            )
        if name in own and not own[name].equals(other[name]):
            codes = _number_labels(own[name], other[name])[len(own[name]) :]
            recoded[name] = own[name].append(other[name][codes >= len(own[name])]), codes
    return recoded


def _match_features(cells: Selection, partners: Selection, staged: Schema) -> Selection:
    """Return the partners with the features of the cells, in each matrix that both have.

    Those are the features that the cells have before any stage, so that the same stages suit both. `staged`
    describes the cells after the stages so far. Partners that were narrowed to that width follow it instead.
    """
    assert cells.catalog is not None
    assert partners.catalog is not None
    stored = alone(cells).with_all_features().schema.matrices
    is_one_source = partners.catalog.has_cells_of(cells.catalog)
    for key, matrix in partners.schema.matrices.items():
        ours = [each[key] for each in (stored, staged.matrices) if key in each]
        as_wide = [each.var().index for each in ours if each.width == matrix.width]
        # Within one source, another width is the user's own .select(), and cannot pass for the cells'.
        if not ours or (is_one_source and not as_wide) or any(map(matrix.var().index.equals, as_wide)):
            continue
        wanted = as_wide[0] if as_wide else ours[0].var().index
        sources = _places_of(wanted, matrix.var().index, key)
        if _device_of(partners) is not None:
            raise ValueError(
                f"The partners' features of {key!r} differ from the cells', and a cache on a device is "
                f"fixed. Before .cache(), call .select({key!r}, cells.var[{key!r}].index) on the partners."
            )
        partners = derive.select(partners, key, matrix, sources, wanted)
    return partners


def _places_of(wanted: pd.Index, names: pd.Index, key: str) -> Array:
    """Return the partners' column for each of the cells' features."""
    if any(each.dtype.kind in "iu" for each in (wanted, names)):
        raise ValueError(
            f"The cells' {len(wanted):,} columns of {key!r} cannot be matched to the partners' "
            f"{len(names):,}, since they do not both have names. Store both with names, or both with the "
            "same columns and no names, or give the partners' matrix another key with matrices=."
        )
    if len(lacking := wanted[~wanted.isin(names)]):
        raise ValueError(
            f"The partners lack {len(lacking):,} of the cells' {len(wanted):,} features of {key!r}, such as "
            f"{listing(lacking, 3)}. Theirs are named like {listing(names, 3)}. Keep the features that both "
            f"have, with cells.select({key!r}, cells.var[{key!r}].index.isin(partners.var[{key!r}].index)), "
            f'or ask for zeros with partners.select({key!r}, cells.var[{key!r}].index, missing="zero").'
        )
    is_wanted = names.isin(wanted)
    for each in (wanted, names[is_wanted]):
        if each.has_duplicates:
            raise ValueError(
                f"The feature names {listing(each[each.duplicated()].unique(), 3)} of {key!r} repeat, so the "
                'partners cannot be matched by them. Open both with unique ids, as in var_names="gene_ids".'
            )
    return np.asarray(np.flatnonzero(is_wanted)[names[is_wanted].get_indexer(wanted)])
