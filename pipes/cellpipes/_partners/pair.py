"""`Batches.pair`: the pool from which each cell draws, and partners' features and labels matched by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._errors import listing, warn
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._partners.draws import FixedFromPool, FromPool
from cellpipes._partners.reading import (
    Partners,
    SharedCodes,
    add_partners,
    alone,
    device_of,
    partners_of,
    source_of,
    warn_if_slow,
)
from cellpipes._plan.batching import count_members, sort_by_group
from cellpipes._plan.seeds import position_dtype
from cellpipes._stages.schema import Schema
from cellpipes._torch.nodes import StageNode, schema_of
from cellpipes._types import Array

_MOST_NAMED = 5


class _Groups(NamedTuple):
    # Each cell's group.
    codes: Array
    names: tuple[str, ...]
    # Each group's label in each column.
    labels: pd.DataFrame


class _Pools(NamedTuple):
    """The arguments of `FromPool`. A cell that has no pool has -1."""

    pool_of: Array
    members: Array
    sizes: Array


def pair(
    pipe: IterDataPipe[Any], partners: object, on: object, fallback: object, fixed: bool, prefix: str
) -> StageNode:
    source, theirs = source_of(pipe, "pair", prefix), _selection_of(partners)
    cells, columns = source.selection, _as_names(on, "on")
    _require_same_device(cells, theirs)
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
    warn_if_slow(theirs.reader.matrices.values(), "the partners")
    options = [f"{len(theirs):,} cells", f"on={columns}", *[f"fallback={looser}"] * (looser is not None)]
    description = f"pair({', '.join([*options, *['fixed=True'] * bool(fixed), f'prefix={prefix!r}'])})"
    description += f", with partners cached {theirs.cached_where}" * (theirs.cached_where is not None)
    draw = (FixedFromPool if fixed else FromPool)(*pools)
    return add_partners(pipe, source, Partners(prefix, matched, draw, description, recoded, given=theirs))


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


def _require_same_device(cells: Selection, partners: Selection) -> None:
    """Partners on the host go with any cells, since a batch's rows are sent to the cells' device."""
    if (held_on := device_of(partners)) not in (None, device_of(cells)):
        raise ValueError(
            f"The partners are cached on {held_on}, and the pipe's own cells are not. Cache both there, or "
            f'keep the partners on the host and add .to("{held_on}") to the pipe.'
        )


def _as_names(columns: object, argument: str) -> list[str]:
    names = [columns] if isinstance(columns, str) else columns
    if not isinstance(names, Sequence | pd.Index) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{argument}= takes names of obs columns, or [] for any partner, not a {type(columns).__name__}. "
            "Add values of your own with .assign()."
        )
    return list(dict.fromkeys(names))


def _groups(cells: Selection, columns: list[str]) -> _Groups:
    codes, names = cells.groups(columns)
    example = np.zeros(len(names), np.int64)
    example[codes] = np.arange(len(codes), dtype=position_dtype(len(codes)))
    few = cells.take(example)
    return _Groups(codes, names, pd.DataFrame({name: few.series(name) for name in columns}))


def _match(
    cells: Selection, partners: Selection, columns: list[str], among: Array | None = None
) -> tuple[_Pools, str | None]:
    """Return the pools, and what to say if a cell has none. `among` masks the cells that need one."""
    everyone = np.arange(len(partners), dtype=position_dtype(len(partners)))
    if not len(partners):
        raise ValueError("There are no partners to draw from. Check the query or mask of their .subset().")
    if not columns:
        return _Pools(np.zeros(len(cells), np.int8), everyone, np.array([len(partners)])), None
    ours = _groups(cells, columns)
    try:
        theirs = _groups(partners, columns)
    except KeyError as error:
        error.add_note("The partners need each column of on= too.")
        raise
    # Labels are compared, not codes, since the partners may come from other files.
    numbers = pd.DataFrame({name: _number_labels(theirs.labels[name], ours.labels[name]) for name in columns})
    pool_of_group = numbers.groupby(columns, sort=False).ngroup().to_numpy()[len(theirs.names) :]
    # Two cells whose labels are unknown are not known to agree.
    is_missing = ours.labels.isna()
    is_lost = (pool_of_group >= len(theirs.names)) | is_missing.to_numpy().any(axis=1)
    pool_of = np.where(is_lost, -1, pool_of_group).astype(theirs.codes.dtype)[ours.codes]
    pools = _Pools(pool_of, *sort_by_group(everyone, theirs.codes, len(theirs.names)))
    sizes = count_members(None, ours.codes if among is None else ours.codes[among], len(ours.names))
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
        f"{_listing([ours.names[group] for group in lost])}. The partners have: {_listing(theirs.names)}. "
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
        changed = [not np.array_equal(*both, equal_nan=True) for both in zip(wide, rounded, strict=True)]
        if not all(changed) and all(map(_count_alike, wide, rounded)):
            parts = list(map(pd.Series, rounded))
    return np.asarray(pd.factorize(pd.concat(parts, ignore_index=True))[0])


def _count_alike(one: Array, other: Array) -> bool:
    return len(np.unique(one)) == len(np.unique(other))


def _listing(names: Sequence[str]) -> str:
    more = f"; and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return "; ".join(names[:_MOST_NAMED]) + more


def _match_codes(cells: Selection, partners: Selection) -> dict[str, SharedCodes]:
    """Return new codes for the partners' columns, where the cells have the column with other codes."""
    own, other, recoded = cells.categories, partners.categories, {}
    for earlier in partners_of(cells):  # Their labels have taken the next codes.
        own |= {name: shared.categories for name, shared in earlier.recoded.items()}
    for name in sorted({*alone(cells).schema.other_keys} & {*partners.schema.other_keys}):
        if (name in own) != (name in other):
            coded, plain = ("cells", "partners") if name in own else ("partners", "cells")
            raise ValueError(
                f"The column {name!r} holds codes of labels for the {coded}, and plain numbers for the "
                f"{plain}. Open both with the same categories=, or give one of the columns another key."
            )
        if name in own and not own[name].equals(other[name]):
            codes = _number_labels(own[name], other[name])[len(own[name]) :]
            recoded[name] = SharedCodes(own[name].append(other[name][codes >= len(own[name])]), codes)
    return recoded


def _match_features(cells: Selection, partners: Selection, staged: Schema) -> Selection:
    """Return the partners with the features of the cells, in each matrix that both have.

    Those are the features that the cells have before any stage, so that the same stages suit both. `staged`
    describes the cells after the stages so far. Partners that were narrowed to that width follow it instead.
    """
    assert cells.catalog is not None
    assert partners.catalog is not None
    stored, is_one_source = alone(cells).schema.matrices, partners.catalog.has_cells_of(cells.catalog)
    for key, matrix in partners.schema.matrices.items():
        ours = [each[key] for each in (stored, staged.matrices) if key in each]
        as_wide = [each.var().index for each in ours if each.width == matrix.width]
        # Within one source, another width is the user's own .select(), and cannot pass for the cells'.
        if not ours or (is_one_source and not as_wide) or any(map(matrix.var().index.equals, as_wide)):
            continue
        wanted = as_wide[0] if as_wide else ours[0].var().index
        sources = _places_of(wanted, matrix.var().index, key)
        if device_of(partners) is not None:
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
