"""`Batches.pair`: the pool of partners from which each cell draws."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._api import derive
from cellpipes._api.partners import add_partners, device_of, ready_to_draw, source_of
from cellpipes._datapipes.nodes import StageNode
from cellpipes._feeds.paired import Partners
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._plan.batching import count_members, sort_by_group
from cellpipes._plan.seeds import position_dtype
from cellpipes._stages.partner_draws import FixedFromPool, FromPool
from cellpipes._types import Array

_MOST_NAMED = 5


class _Groups(NamedTuple):
    # Each cell's group.
    codes: Array
    names: tuple[str, ...]
    # Each group's label in each column, as Python objects.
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
    pools, problem = _match(cells, theirs, columns)
    looser = None if fallback is None else _as_names(fallback, "fallback")
    if looser is not None and problem:
        if (pools.pool_of < 0).all():
            warnings.warn(
                f"No partner agrees with any cell in {columns}, so all use the fallback.", stacklevel=3
            )
        second, problem = _match(cells, theirs, looser, among=pools.pool_of < 0)
        pools = _Pools(
            np.where(pools.pool_of < 0, second.pool_of.astype(np.int32) + len(pools.sizes), pools.pool_of),
            np.concatenate([pools.members, second.members]),
            np.concatenate([pools.sizes, second.sizes]),
        )
    if problem:
        raise ValueError(problem)
    _warn_of_differences(cells, theirs, [*columns, *(looser or ())], prefix)
    options = [f"{len(theirs):,} cells", f"on={columns}", *[f"fallback={looser}"] * (looser is not None)]
    description = f"pair({', '.join([*options, *['fixed=True'] * bool(fixed), f'prefix={prefix!r}'])})"
    draw = (FixedFromPool if fixed else FromPool)(*pools)
    return add_partners(
        pipe, source, Partners(prefix, ready_to_draw(theirs, device_of(cells)), draw, description)
    )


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
    return _Groups(codes, names, pd.DataFrame({name: few.series(name).astype(object) for name in columns}))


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
    both = pd.concat([theirs.labels, ours.labels], ignore_index=True)
    numbers = pd.DataFrame({name: pd.factorize(column)[0] for name, column in both.items()})
    pool_of_group = numbers.groupby(columns, sort=False).ngroup().to_numpy()[len(theirs.names) :]
    is_lost = pool_of_group >= len(theirs.names)
    pool_of = np.where(is_lost, -1, pool_of_group).astype(theirs.codes.dtype)[ours.codes]
    pools = _Pools(pool_of, *sort_by_group(everyone, theirs.codes, len(theirs.names)))
    sizes = count_members(None, ours.codes if among is None else ours.codes[among], len(ours.names))
    if not len(lost := np.flatnonzero(is_lost & (sizes > 0))):
        return pools, None
    return pools, (
        f"{sizes[lost].sum():,} cells have no partner that agrees in {columns}. Their groups are: "
        f"{_listing([ours.names[group] for group in lost])}. The partners have: {_listing(theirs.names)}. "
        "Add partners, give fewer columns as on= or fallback=, or leave these cells out with .subset()."
    )


def _listing(names: Sequence[str]) -> str:
    more = f"; and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return "; ".join(names[:_MOST_NAMED]) + more


def _warn_of_differences(cells: Selection, partners: Selection, columns: list[str], prefix: str) -> None:
    """Warn where a key and the partners' twin of it look alike, and their numbers mean different things."""
    ours, theirs = cells.schema.matrices, partners.schema.matrices
    for key in (key for key in ours if key in theirs and ours[key].width == theirs[key].width):
        if not ours[key].var().index.equals(theirs[key].var().index):
            warnings.warn(
                f"The columns of {prefix}_{key} are other features than those of {key}, or in another order. "
                f"To match them, pass partners.select({key!r}, cells.var[{key!r}].index).",
                stacklevel=4,
            )
    own, other = cells.categories, partners.categories
    for name in dict.fromkeys(columns):
        if name in own and name in other and not own[name].equals(other[name]):
            warnings.warn(
                f"Partners are matched by label, but the codes in {prefix}_{name} stand for other labels "
                f"than those in {name}. Open both with the same categories=, or assign before you subset.",
                stacklevel=4,
            )
