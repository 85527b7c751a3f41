"""From the arguments of `shuffle`, `sample`, `batch` and `batch_sets` to an order and a plan."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cellpipes._catalog.encoding import parts
from cellpipes._errors import listing, warn
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._feeds.window import held_share
from cellpipes._imports import pd
from cellpipes._obs.choosing import per_cell, positive
from cellpipes._plan.batching import Batching, count_members, sort_by_group
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from cellpipes._plan.profile import (
    GROUPED_WINDOW_BYTES,
    Access,
    ReadProfile,
    choose_block,
    choose_lanes,
    choose_remote_windows,
    choose_stored_window,
    choose_window,
    followed_groups,
)
from cellpipes._plan.rotation import Rotation
from cellpipes._plan.seeds import position_dtype
from cellpipes._runtime.seeding import resolve_seed
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._types import Array

Seed = int | torch.Generator | None
Columns = str | Sequence[str]

# An epoch's draws are held at once, so these take 16 GiB. A pretraining epoch has up to a billion.
_MOST_DRAWS = 1 << 32
# Real batches have thousands of cells, and real windows a few GiB.
_MOST_IN_BATCH = 1 << 22
_MOST_WINDOW_BYTES = 256 << 30
_MOST_NAMED = 5


def shuffle_order(selection: Selection, seed: Seed, block: int | str, window: int | str) -> Order:
    if isinstance(seed, bool | np.bool_):
        raise TypeError(
            ".shuffle() takes a seed, and always shuffles. For the stored order leave it out, as in "
            "`cells.shuffle() if training else cells`."
        )
    profile, rows = selection.read_profile(), selection.rows
    automatic = {name for name, value in (("block", block), ("window", window)) if value == "auto"}
    given = None if window == "auto" else positive(window, "window")
    if given is None and profile.access is Access.IN_WHOLE_GROUPS and profile.n_bytes > GROUPED_WINDOW_BYTES:
        first = 0 if rows is None else int(rows.min())
        profile = replace(profile, held_share=held_share(selection.reader.own_matrices.values(), first))
    block = choose_block(profile, given) if block == "auto" else positive(block, "block")
    if given is not None and given < block:
        raise ValueError(f"window={given} cannot hold a block of {block}. It should hold hundreds.")
    window, first_window = given or choose_window(profile, block), 0
    if given is None and selection.is_remote:
        window, first_window = choose_remote_windows(profile, block)
    size = min(window, profile.n_rows) * profile.row_bytes
    if len(automatic) < 2 and profile.chunk_rows and size > _MOST_WINDOW_BYTES:
        raise ValueError(
            f"A window of {window:,} cells would hold {size / 2**30:,.0f} GiB of decoded rows, and the "
            f"limit is {_MOST_WINDOW_BYTES >> 30} GiB. Lower window and block, or .cache() the cells."
        )
    return Order(
        "shuffle",
        resolve_seed(seed),
        block,
        window,
        frozenset(automatic | _drawn(seed)),
        by_row=np.argsort(rows, kind="stable") if rows is not None and (np.diff(rows) < 0).any() else None,
        group_edges=followed_groups(profile) if block > 1 else None,
        lanes=choose_lanes(profile),
        first_window=first_window,
    )


def sample_order(
    selection: Selection,
    n: int | None,
    weights: Any,
    balance: Columns | None,
    shares: Any,
    replaces: bool,
    seed: Seed,
) -> Order:
    draws = len(selection) if n is None else positive(n, "n")
    if draws > max(_MOST_DRAWS, len(selection)):
        raise ValueError(
            f"n={draws:,} is above the limit of {_MOST_DRAWS:,} draws an epoch, which take 4 bytes each. "
            "Draw fewer, and run more epochs: each one draws anew."
        )
    if draws and not len(selection):
        raise ValueError(f"Cannot draw {draws} cells from none.")
    if shares is not None and balance is None:
        raise ValueError('shares= needs the column that has its labels, as in balance="study".')
    if weights is not None and not replaces:
        raise ValueError(
            "With replace=False, the cells of a class all come equally often, so weights= cannot apply. "
            "Leave one of them out, or give the classes their shares with balance= and shares=."
        )
    return Order(
        "sample",
        resolve_seed(seed),
        window=choose_window(selection.read_profile(), 1),
        automatic=frozenset({"window"} | _drawn(seed)),
        draws=draws,
        cumulative_weights=_cumulative_weights(selection, weights, balance, shares)
        if draws and replaces
        else None,
        rotation=_rotation(selection, balance, shares) if draws and not replaces else None,
    )


def order_for_cache(order: Order, profile: ReadProfile) -> Order:
    """Return the order that the same calls would have given over a cache with this profile."""
    profile, given = profile.as_cached(), None if "window" in order.automatic else order.window
    block = choose_block(profile, given) if "block" in order.automatic else order.block
    window = choose_stored_window(profile) if order.kind == "stored" else choose_window(profile, block)
    return replace(order, block=block, window=given or window, group_edges=None, first_window=0)


def _drawn(seed: Seed) -> set[str]:
    """Return the marks for `Order.automatic` of a seed that is drawn from a generator."""
    return {"seed", "unseeded"} if seed is None else {"seed"} if isinstance(seed, torch.Generator) else set()


def _rotation(selection: Selection, balance: Columns | None, shares: Any) -> Rotation:
    positions = np.arange(len(selection), dtype=position_dtype(len(selection)))
    if balance is None:
        return Rotation(positions, np.array([len(positions)]), np.ones(1))
    classes, labels = selection.groups(balance)
    selection.require_labels(balance, "balance=")
    members, sizes = sort_by_group(positions, classes, len(labels))
    return Rotation(members, sizes, _class_shares(selection, balance, shares, classes, sizes > 0))


def _class_shares(
    selection: Selection, balance: Columns, shares: Any, classes: Array, can_come: Array
) -> Array:
    """Return each class's share, as a part of the largest. Those that cannot come need none."""
    if shares is None:
        return np.ones(len(can_come))
    if not isinstance(shares, Mapping | pd.Series):
        raise TypeError(f"shares must map each label of {balance!r} to its share, and {shares!r} does not.")
    given = dict(shares.items())
    if len(given) < len(shares):
        raise ValueError("shares names a label twice. Give each label one share.")
    for label, share in given.items():
        if not (isinstance(share, numbers.Real) and 0 <= float(share) < math.inf):
            raise ValueError(f"A share must be a finite number, 0 or more, but {label!r} has {share!r}.")
    if not any(given.values()):
        raise ValueError("shares must give some label more than 0.")

    examples = np.empty(len(can_come), np.int64)
    for part in parts(len(classes)):
        examples[classes[part]] = np.arange(*part.indices(len(classes)))
    names = [balance] if isinstance(balance, str) else balance
    columns = [selection.values(name).series.iloc[examples[can_come]].tolist() for name in names]
    labels = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    known = set(labels)
    if unknown := [label for label, share in given.items() if share and label not in known]:
        raise ValueError(
            f"shares names {listing(unknown, _MOST_NAMED)}, but no cell that can be drawn has that label in "
            f"{balance!r}. The labels are {listing(labels)}."
        )
    if lacking := [label for label in labels if label not in given]:
        raise ValueError(
            f"shares lacks {listing(lacking, _MOST_NAMED)} of {balance!r}. To leave a label out, give it 0."
        )
    found = np.zeros(len(can_come))
    found[can_come] = [given[label] for label in labels]
    return np.asarray(found / found.max())


def _cumulative_weights(
    selection: Selection, weights: Any, balance: Columns | None, shares: Any
) -> Array | None:
    """Return the running sum of each position's chance. With both, weights apply within each class."""
    if weights is None and balance is None:
        return None
    if weights is None:
        chances = np.ones(len(selection))
    else:
        series = (
            selection.series(weights) if isinstance(weights, str) else per_cell(selection, weights, "weights")
        )
        try:
            chances = series.to_numpy(np.float64, na_value=np.nan, copy=True)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"weights must be numbers ({error}). To even out labels, pass balance=."
            ) from None
        if not (np.isfinite(chances).all() and (chances >= 0).all() and chances.any()):
            raise ValueError("weights must be finite, not negative, not missing, and not all zero.")
    if balance is not None:
        classes, labels = selection.groups(balance)
        selection.require_labels(balance, "balance=", among=None if weights is None else chances > 0)
        totals = np.zeros(len(labels))
        np.add.at(totals, classes, chances)
        own_shares = _class_shares(selection, balance, shares, classes, totals > 0)
        totals[totals == 0] = 1
        for part in parts(len(chances)):
            chances[part] = chances[part] / totals[classes[part]] * own_shares[classes[part]]
    return np.asarray(np.cumsum(chances, out=chances))


def plan_batches(
    selection: Selection, order: Order | None, size: int, min_size: int, by: Columns | None, drop_last: bool
) -> Plan:
    size, min_size = positive(size, "size"), positive(min_size, "min_size")
    if min_size > size:
        raise ValueError(f"min_size={min_size} is above size={size}.")
    if order is not None:
        _check_batch_size(min(size, order.length(len(selection))), len(selection), "size")
    groups, names = (None, ()) if by is None else selection.groups(by)
    return _plan(selection, order, Batching(size, drop_last, min_size, groups, names))


def plan_sets(
    selection: Selection, order: Order | None, sets: int, size: int, by: Columns, drop_last: bool
) -> Plan:
    sets, size = positive(sets, "sets"), positive(size, "size")
    _check_batch_size(sets * size, len(selection), "sets * size")
    schema = derive.with_matrices(selection, "batch_sets").schema
    if "repeat" in (*schema.matrices, *schema.other_keys):
        raise ValueError(
            ".batch_sets() marks its fillers in batch['repeat'], and these cells have that key already. "
            'Give the column another, as in cellpipes.open(data, obs={"replicate": "repeat"}).'
        )
    if by is None:
        raise TypeError("by= must name the obs columns whose groups the sets are made from.")
    if order is not None and "block" in order.automatic:
        # No window mixes the cells of a set afterwards, so with blocks it would be a run of rows.
        order = replace(order, block=1)
    groups, names = selection.groups(by)
    selection.require_labels(by, "by=")
    return _plan(selection, order, Batching(sets * size, drop_last, 1, groups, names, set_size=size))


def check_sampler(order: Order | None, sampler: object) -> None:
    if order is not None:
        raise ValueError(f"The sampler decides the order, so remove .{order.kind}() before it.")
    if isinstance(sampler, Iterator) and not isinstance(sampler, IterDataPipe):
        raise TypeError("An iterator would be empty in the second epoch. Pass a list or a sampler.")
    if not isinstance(sampler, Iterable):
        raise TypeError(f"batch_from takes an iterable of position lists, not {type(sampler).__name__}.")


def require_unordered(order: Order | None, method: str) -> None:
    if order is None:
        return
    if method in ("shuffle", "sample"):
        raise ValueError(f"These cells already have .{order.kind}(). Keep one of shuffle and sample.")
    raise ValueError(f"Choose cells before their order: write .{method}(...).{order.kind}(...).")


def _check_batch_size(size: int, n_cells: int, what: str) -> None:
    """Refuse a batch that only repeats of the cells could fill, and that would fill the memory."""
    if size > (most := max(n_cells, _MOST_IN_BATCH)):
        raise ValueError(
            f"{what} makes batches of {size:,} cells, and the limit is {most:,}. Make it smaller."
        )


def _plan(selection: Selection, order: Order | None, batching: Batching) -> Plan:
    if order is None:
        order = Order(window=choose_stored_window(selection.read_profile()), automatic=frozenset({"window"}))
    plan = Plan(len(selection), order, batching)
    if problem := _lost_cells(plan):
        warn(problem)
    return plan


def _lost_cells(plan: Plan) -> str | None:
    """Return a warning if an epoch has no batch at all, or none of some group."""
    batching, cells = plan.batching, plan.order.length(plan.count)
    if cells == 0:
        return "There are no cells, so an epoch has no batches. Check the query or mask of .subset()."
    if not batching.drop_last or (batching.groups is None and cells >= batching.size):
        return None
    if batching.groups is None:
        return (
            f"drop_last=True drops all {cells} cells, which do not fill one batch of {batching.size}. "
            "Leave it out, or lower the size."
        )
    drawn = plan.order.sequence(plan.count, 0) if plan.order.kind == "sample" else None
    sizes = count_members(drawn, batching.groups, len(batching.group_names))
    least = batching.set_size or batching.size
    if len(lost := np.flatnonzero((sizes > 0) & (sizes < least))):
        names = "; ".join(batching.group_names[group] for group in lost[:_MOST_NAMED])
        return (
            f"drop_last=True drops {len(lost)} of the {len(sizes)} groups whole, since they have fewer than "
            f"{least} cells an epoch: {names}{'; ...' * (len(lost) > _MOST_NAMED)}. To keep them, "
            "leave drop_last out or lower the size. To do without them, use .subset()."
        )
    if batching.set_size and not plan.steps(0, 1):
        return "drop_last=True drops all sets, which do not fill one batch."
    return None
