"""Dividing positions into disjoint parts."""

import numpy as np

from cellpipes._plan.seeds import stream
from cellpipes._types import Array

# A split by group keeps the best of several attempts. Few groups need more, and each is placed in Python.
_GROUPS_TO_PLACE = 4096  # Over all attempts.
_MOST_ATTEMPTS = 16


def split(count: int, fractions: Array, groups: Array | None, strata: Array | None, seed: int) -> list[Array]:
    """Return each part's ascending positions. Groups stay whole, and each stratum is shared out alike."""
    random = stream("split", seed)
    if strata is None:
        strata = np.zeros(count, np.int8)
    if count == 0:
        part_of = np.empty(0, np.int32)
    elif groups is None:
        part_of = _split_cells(fractions, strata, random)
    else:
        part_of = _split_groups(fractions, groups, strata, random)[groups]
    return [np.flatnonzero(part_of == part) for part in range(len(fractions))]


def _split_cells(fractions: Array, strata: Array, random: np.random.RandomState) -> Array:
    shuffled = random.permutation(len(strata))
    shuffled = shuffled[np.argsort(strata[shuffled], kind="stable")]
    owed = np.zeros(len(fractions))
    runs = []
    for size in np.bincount(strata):
        # What rounding owes a part is carried on, so that many small strata do not starve it.
        shares = np.floor(fractions * size + 1e-9).astype(np.int64)
        owed += fractions * size - shares
        rounded_up = np.argsort(np.where(fractions > 0, -owed, np.inf), kind="stable")[: size - shares.sum()]
        shares[rounded_up] += 1
        owed[rounded_up] -= 1
        runs.append(np.repeat(np.arange(len(fractions), dtype=np.int32), shares))
    part_of = np.empty(len(strata), np.int32)
    part_of[shuffled] = np.concatenate(runs)
    return part_of


def _split_groups(fractions: Array, groups: Array, strata: Array, random: np.random.RandomState) -> Array:
    n_groups, n_strata = int(groups.max()) + 1, int(strata.max()) + 1
    if n_groups < np.count_nonzero(fractions):
        raise ValueError(
            f"{n_groups} group(s) cannot fill {np.count_nonzero(fractions)} parts. "
            "Split by a column with more groups, or into fewer parts."
        )
    pairs = groups.astype(np.int64) * n_strata + strata
    table = np.bincount(pairs, minlength=n_groups * n_strata).reshape(n_groups, n_strata)
    shares = table / np.maximum(table.sum(axis=0), 1)
    attempts = min(max(_GROUPS_TO_PLACE // n_groups, 1), _MOST_ATTEMPTS)
    placed = [_place_groups(fractions, shares, random.permutation(n_groups)) for _ in range(attempts)]
    return min(placed, key=lambda attempt: attempt[0])[1]


def _place_groups(fractions: Array, shares: Array, order: Array) -> tuple[float, Array]:
    """Put each group in the part that most lacks its strata. Return the misfit and each group's part."""
    lacking = np.repeat(fractions[:, None], shares.shape[1], axis=1)
    wanted = fractions > 0
    empty = wanted.copy()
    part_of = np.empty(len(order), np.int32)
    for placed, group in enumerate(order):
        allowed = empty if len(order) - placed <= empty.sum() else wanted
        need = np.round((lacking * shares[group]).sum(axis=1), 12)
        part = part_of[group] = np.argmax(np.where(allowed, need, -np.inf))
        lacking[part] -= shares[group]
        empty[part] = False
    return round(float(np.square(lacking).sum()), 12), part_of
