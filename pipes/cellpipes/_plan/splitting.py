"""Dividing positions into disjoint parts."""

from __future__ import annotations

import numpy as np

from cellpipes._imports import scipy
from cellpipes._plan.batching import sort_by_group
from cellpipes._plan.seeds import permutation, stream
from cellpipes._types import Array

# A split by group keeps the best of several attempts. Few groups need more, and each is placed in Python.
_GROUPS_TO_PLACE = 4096  # Over all attempts.
_MOST_ATTEMPTS = 16
# Bounds scratch memory.
_COUNTED_AT_ONCE = 1 << 20
# Far more than the order of a sum's terms can change it by.
_CLEAR_LEAD = 1e-9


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
    for start in range(0, len(groups), _COUNTED_AT_ONCE):
        pairs = groups[start : start + _COUNTED_AT_ONCE], strata[start : start + _COUNTED_AT_ONCE]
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
