"""Calls on `Cells` that would run, and return other batches than were meant."""

from __future__ import annotations

import warnings
from collections.abc import Collection

import numpy as np

from cellpipes._imports import pd
from cellpipes._plan.batching import count_members
from cellpipes._plan.epoch import Plan

_MOST_NAMED = 5


def check_shuffle_seed(seed: object) -> None:
    if seed is False:
        raise TypeError(
            ".shuffle() takes a seed, and always shuffles. For the stored order leave it out, as in "
            "`cells.shuffle() if training else cells`."
        )
    if seed is True:
        warnings.warn(".shuffle(True) means seed=1. Write .shuffle(), or give a number.", stacklevel=4)


def warn_of_edits(
    shown: object, original: pd.DataFrame | None, adopted: Collection[str], stacklevel: int
) -> None:
    """Warn if the user has changed our copy of obs, except in the columns that they now assign."""
    if original is None or not isinstance(shown, pd.DataFrame) or not shown.index.equals(original.index):
        what = "was replaced, or its rows were changed"
    elif edited := [
        name
        for name, column in shown.items()
        if name not in adopted and not (name in original and column.equals(original[name]))
    ]:
        what = f"was edited in {edited[:_MOST_NAMED]}"
    else:
        return
    warnings.warn(
        f"cells.obs {what}, but it is a copy: batches, queries and splits do not see that. Write "
        "cells = cells.assign(name=values) to set a column, and .subset() to choose rows. "
        "For a table of your own, edit cells.obs.copy().",
        stacklevel=stacklevel,
    )


def warn_of_lost_cells(plan: Plan) -> None:
    """Warn if an epoch has no batch at all, or none of some group."""
    batching, cells = plan.batching, plan.order.length(plan.count)
    if cells == 0:
        problem = "There are no cells, so an epoch has no batches. Check the query or mask of .subset()."
    elif not batching.drop_last:
        return
    elif batching.groups is None:
        if cells >= batching.size:
            return
        problem = (
            f"drop_last=True drops all {cells} cells, which do not fill one batch of {batching.size}. "
            "Leave it out, or lower the size."
        )
    else:
        drawn = plan.order.sequence(plan.count, 0) if plan.order.kind == "sample" else None
        sizes = count_members(drawn, batching.groups, len(batching.group_names))
        least = batching.set_size or batching.size
        if not len(lost := np.flatnonzero((sizes > 0) & (sizes < least))):
            if batching.set_size and not plan.steps(0, 1):
                warnings.warn("drop_last=True drops all sets, which do not fill one batch.", stacklevel=4)
            return
        names = "; ".join(batching.group_names[group] for group in lost[:_MOST_NAMED])
        problem = (
            f"drop_last=True drops {len(lost)} of the {len(sizes)} groups whole, since they have fewer than "
            f"{least} cells an epoch: {names}{'; ...' * (len(lost) > _MOST_NAMED)}. To keep them, "
            "leave drop_last out or lower the size. To do without them, use .subset()."
        )
    warnings.warn(problem, stacklevel=4)
