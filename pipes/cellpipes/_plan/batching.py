"""Cutting positions into batches, the same number for every rank, or into the disjoint parts of a split."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cellpipes._imports import scipy
from cellpipes._plan.seeds import permutation, stream
from cellpipes._types import Array

# Bounds the scratch arrays of a sort or a count to about 25 MB.
_CELLS_AT_ONCE = 1 << 20
# A split by group keeps the best of several attempts. Few groups need more, and each is placed in Python.
_GROUPS_TO_PLACE = 4096  # Over all attempts.
_MOST_ATTEMPTS = 16
# Far more than the order of a sum's terms can change it by.
_CLEAR_LEAD = 1e-9


@dataclass(frozen=True, eq=False)
class Batching:
    """The options of `.batch` or `.batch_sets`."""

    size: int
    drop_last: bool = False
    min_size: int = 1
    # Each position's group, from 0, if batches must stay within one.
    groups: Array | None = field(default=None, repr=False)
    group_names: tuple[str, ...] = field(default=(), repr=False)
    # Above 0, a batch is sets of this many cells, and it is those that stay within a group.
    set_size: int = 0


class Window(NamedTuple):
    """Consecutive batches whose cells are read together."""

    first_step: int
    batches: list[Array]
    # For batches of sets: a mask of the cells that only fill up a short one.
    repeats: list[Array] | None = None


class Cut(NamedTuple):
    """Step `s` of rank `r` is `sequence[starts[r, s] : starts[r, s] + sizes[r, s]]`."""

    sequence: Array
    starts: Array
    sizes: Array


def count_steps(cells: int, batching: Batching, world_size: int) -> int:
    """Return each rank's steps over ungrouped cells, or raise if no cut meets the options."""
    if batching.drop_last:
        return cells // (batching.size * world_size)
    steps = -(-cells // (batching.size * world_size))
    if steps * world_size * batching.min_size > cells:
        raise ValueError(
            f"{cells} cells cannot be cut into batches of {batching.min_size} to {batching.size} cells with "
            f"the same number of steps on {world_size} rank(s): that takes {steps * world_size} batches. "
            "Pass drop_last=True, or change size, min_size or the number of ranks."
        )
    return steps


def count_group_batches(group_sizes: Array, batching: Batching, world_size: int) -> Array:
    """Return each group's batches. Unless some are to be dropped, their sum is a multiple of `world_size`."""
    if batching.drop_last:
        return np.asarray(group_sizes // batching.size)
    counts, most = -(-group_sizes // batching.size), group_sizes // batching.min_size
    for group in np.flatnonzero(counts > most)[:1]:
        raise ValueError(
            f"The {group_sizes[group]} cell(s) of group {batching.group_names[group]} cannot be cut into "
            f"batches of {batching.min_size} to {batching.size} cells. Lower min_size, change size, "
            "or leave the group out with .subset()."
        )
    lacking = -int(counts.sum()) % world_size
    divisible = [(-group_sizes[group] / counts[group], group) for group in np.flatnonzero(counts < most)]
    heapq.heapify(divisible)
    for _ in range(lacking):
        if not divisible:
            raise ValueError(
                f"{group_sizes.sum()} cells cannot be cut into batches of {batching.min_size} to "
                f"{batching.size} cells of one group with the same number of steps on {world_size} ranks. "
                "Change size, min_size or the number of ranks."
            )
        _, group = heapq.heappop(divisible)
        counts[group] += 1
        if counts[group] < most[group]:
            heapq.heappush(divisible, (-group_sizes[group] / counts[group], group))
    return np.asarray(counts)


def cut(
    sequence: Array,
    batching: Batching,
    world_size: int,
    random: np.random.RandomState | None,
    *,
    in_turn: bool = False,
) -> Cut:
    """Cut one stretch of `sequence` for each rank, so that it reads its own part of the data.

    With `in_turn`, the ranks take consecutive batches instead. `random` interleaves the groups' batches.
    """
    if batching.groups is not None:
        return _cut_groups(sequence, batching.groups, batching, world_size, random, in_turn)
    steps = count_steps(len(sequence), batching, world_size)
    by_step = _batch_sizes(len(sequence), steps * world_size, batching, world_size)
    sizes = np.ascontiguousarray(by_step.reshape(steps, world_size).T)
    if in_turn:
        return Cut(sequence, (np.cumsum(by_step) - by_step).reshape(steps, world_size).T, sizes)
    return Cut(sequence, np.cumsum(sizes).reshape(sizes.shape) - sizes, sizes)


def _batch_sizes(cells: int, count: int, batching: Batching, together: int = 1) -> Array:
    """Return `count` full batches, with as few of the last as possible evened out, `together` at a time."""
    sizes = np.full(count, batching.size, np.int64)
    shortfall = count * batching.size - cells
    if shortfall > 0:
        evened = -(-shortfall // (batching.size - batching.min_size))
        evened = -(-evened // together) * together
        each, larger = divmod(evened * batching.size - shortfall, evened)
        sizes[-evened:] = each + (np.arange(evened) < larger)
    return sizes


def _cut_groups(
    sequence: Array,
    groups: Array,
    batching: Batching,
    world_size: int,
    random: np.random.RandomState | None,
    in_turn: bool,
) -> Cut:
    sequence, group_sizes = sort_by_group(sequence, groups, len(batching.group_names))
    counts = count_group_batches(group_sizes, batching, world_size)
    all_sizes, all_starts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for cells, count, end in zip(group_sizes, counts, np.cumsum(group_sizes), strict=True):
        all_sizes.append(_batch_sizes(int(cells), int(count), batching))
        all_starts.append(end - cells + np.cumsum(all_sizes[-1]) - all_sizes[-1])
    sizes, starts = np.concatenate(all_sizes), np.concatenate(all_starts)

    # A group's batches keep their order, so that blocks that span two of them are read once.
    batch_groups = np.repeat(np.arange(len(counts)), counts)
    if random is not None:
        random.shuffle(batch_groups)
    batches = np.empty(len(batch_groups), np.int64)
    batches[np.argsort(batch_groups, kind="stable")] = np.arange(len(batch_groups))
    steps = len(batches) // world_size
    by_rank = batches[: steps * world_size].reshape(world_size, steps, order="F" if in_turn else "C")
    return Cut(sequence, starts[by_rank], sizes[by_rank])


def count_members(sequence: Array | None, groups: Array, n_groups: int) -> Array:
    """Count each group's cells in `sequence`, or among all positions."""
    sizes = np.zeros(n_groups, np.int64)
    for start in range(0, len(groups if sequence is None else sequence), _CELLS_AT_ONCE):
        part = slice(start, start + _CELLS_AT_ONCE)
        sizes += np.bincount(groups[part if sequence is None else sequence[part]], minlength=n_groups)
    return sizes


def sort_by_group(sequence: Array, groups: Array, n_groups: int) -> tuple[Array, Array]:
    """Sort stably, a part at a time: one argsort of an atlas would take gigabytes."""
    group_sizes = count_members(sequence, groups, n_groups)
    free = np.cumsum(group_sizes) - group_sizes
    result = np.empty_like(sequence)
    for start in range(0, len(sequence), _CELLS_AT_ONCE):
        part = sequence[start : start + _CELLS_AT_ONCE]
        labels = groups[part]
        counts = np.bincount(labels, minlength=n_groups)
        targets = np.repeat(free - (np.cumsum(counts) - counts), counts) + np.arange(len(part))
        result[targets] = part[np.argsort(labels, kind="stable")]
        free += counts
    return result, group_sizes


def split(count: int, fractions: Array, groups: Array | None, strata: Array | None, seed: int) -> list[Array]:
    """Return each part's ascending positions. Groups stay whole, and each stratum is shared out alike."""
    if strata is None:
        strata = np.zeros(count, np.int8)
    if count == 0:
        part_of = np.empty(0, np.int32)
    elif groups is None:
        part_of = _split_cells(fractions, strata, seed)
    else:
        part_of = _split_groups(fractions, groups, strata, stream("split", seed))[groups]
    return [np.flatnonzero(part_of == part) for part in range(len(fractions))]


def _split_cells(fractions: Array, strata: Array, seed: int) -> Array:
    shuffled, sizes = sort_by_group(permutation(len(strata), "split", seed), strata, int(strata.max()) + 1)
    parts = np.arange(len(fractions), dtype=np.min_scalar_type(len(fractions)))
    owed = np.zeros(len(fractions))
    runs = []
    for size in sizes:
        # What rounding owes a part is carried on, so that many small strata do not starve it.
        shares = np.floor(fractions * size + 1e-9).astype(np.int64)
        owed += fractions * size - shares
        rounded_up = np.argsort(np.where(fractions > 0, -owed, np.inf), kind="stable")[: size - shares.sum()]
        shares[rounded_up] += 1
        owed[rounded_up] -= 1
        runs.append(np.repeat(parts, shares))
    part_of = np.empty(len(strata), parts.dtype)
    part_of[shuffled] = np.concatenate(runs)
    return part_of


def _split_groups(fractions: Array, groups: Array, strata: Array, random: np.random.RandomState) -> Array:
    n_groups, n_strata = int(groups.max()) + 1, int(strata.max()) + 1
    if n_groups < np.count_nonzero(fractions):
        raise ValueError(
            f"{n_groups} group(s) cannot fill {np.count_nonzero(fractions)} parts. "
            "Split by a column with more groups, or into fewer parts."
        )
    # Sparse, since most groups have few of the strata: 100,000 clones by 10,000 genes would take 8 GB.
    shares = scipy.sparse.csr_array((n_groups, n_strata))
    for start in range(0, len(groups), _CELLS_AT_ONCE):
        pairs = groups[start : start + _CELLS_AT_ONCE], strata[start : start + _CELLS_AT_ONCE]
        shares += scipy.sparse.csr_array((np.ones(len(pairs[0])), pairs), shares.shape)
    shares.data /= shares.sum(axis=0)[shares.indices]
    attempts = min(max(_GROUPS_TO_PLACE // n_groups, 1), _MOST_ATTEMPTS)
    placed = [_place_groups(fractions, shares, random.permutation(n_groups)) for _ in range(attempts)]
    return min(placed, key=lambda attempt: attempt[0])[1]


def _place_groups(fractions: Array, shares: scipy.sparse.csr_array, order: Array) -> tuple[float, Array]:
    """Put each group in the part that most lacks its strata. Return the misfit and each group's part."""
    lacking = np.repeat(fractions[:, None], shares.shape[1], axis=1)
    wanted = fractions > 0
    empty = wanted.copy()
    part_of = np.empty(len(order), np.int32)
    for placed, group in enumerate(order):
        allowed = empty if len(order) - placed <= empty.sum() else wanted
        span = slice(shares.indptr[group], shares.indptr[group + 1])
        strata, own = shares.indices[span], shares.data[span]
        need = np.where(allowed, lacking[:, strata] @ own, -np.inf)
        if np.count_nonzero(need > need.max() - _CLEAR_LEAD) > 1:
            # Splits must not change, so a tie is decided by one sum: that over all strata, zeros included.
            row = np.zeros(shares.shape[1])
            row[strata] = own
            need = np.where(allowed, np.round((lacking * row).sum(axis=1), 12), -np.inf)
        part = part_of[group] = np.argmax(need)
        lacking[part, strata] -= own
        empty[part] = False
    return round(float(np.square(lacking).sum()), 12), part_of
