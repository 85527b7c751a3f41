"""From the arguments of `Cells.batch_sets` to a plan.

Calls on `Cells` that would run, and return other batches than were meant.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from cellpipes._errors import warn
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._obs.choosing import check_batch_size, positive
from cellpipes._plan.batching import Batching, count_members
from cellpipes._plan.defaults import choose_stored_window
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order


def plan_sets(
    selection: Selection, order: Order | None, sets: int, size: int, by: str | Sequence[str], drop_last: bool
) -> Plan:
    sets, size = positive(sets, "sets"), positive(size, "size")
    check_batch_size(sets * size, len(selection), "sets * size")
    schema = derive.with_matrices(selection, "batch_sets").schema
    if "repeat" in (*schema.matrices, *schema.other_keys):
        raise ValueError(
            ".batch_sets() marks its fillers in batch['repeat'], and these cells have that key already. "
            'Give the column another, as in cellpipes.open(data, obs={"replicate": "repeat"}).'
        )
    if by is None:
        raise TypeError("by= must name the obs columns whose groups the sets are made from.")
    if order is None:
        order = Order(window=choose_stored_window(selection.read_profile()), automatic=frozenset({"window"}))
    elif "block" in order.automatic:
        # No window mixes the cells of a set afterwards, so with blocks it would be a run of rows.
        order = replace(order, block=1)
    groups, names = selection.groups(by)
    selection.require_labels(by, "by=")
    return Plan(len(selection), order, Batching(sets * size, drop_last, 1, groups, names, set_size=size))


_MOST_NAMED = 5
_UNDO = "To discard the edits, write `del cells.obs`. For a table of your own, edit cells.obs.copy()."


def check_shuffle_seed(seed: object) -> None:
    if isinstance(seed, bool | np.bool_):
        raise TypeError(
            ".shuffle() takes a seed, and always shuffles. For the stored order leave it out, as in "
            "`cells.shuffle() if training else cells`."
        )


def check_edits(shown: object, original: pd.DataFrame | None, adopted: Collection[str]) -> None:
    """Refuse to pass over changes to our copy of obs, except in the columns that are now assigned."""
    if original is None or not isinstance(shown, pd.DataFrame) or not shown.index.equals(original.index):
        raise ValueError(
            "cells.obs was replaced, or its rows were changed, but it is a copy that batches do not see. "
            f"Choose rows with cells.subset(), and set columns with cells.assign(name=values). {_UNDO}"
        )
    columns = {name: column for name, column in shown.items() if name not in adopted}
    if edited := [name for name in columns if name in original and not columns[name].equals(original[name])]:
        raise ValueError(
            f"cells.obs was edited in {edited[:_MOST_NAMED]}, but it is a copy, so batches and queries "
            f"would use the old values. Write cells = cells.assign(**cells.obs[{edited}]). {_UNDO}"
        )
    if added := [name for name in columns if name not in original]:
        warn(
            f"cells.obs has the new columns {added[:_MOST_NAMED]}, but it is a copy, so batches and queries "
            "lack them. Write cells = cells.assign(name=values). Or edit cells.obs.copy()."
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
                warn("drop_last=True drops all sets, which do not fill one batch.")
            return
        names = "; ".join(batching.group_names[group] for group in lost[:_MOST_NAMED])
        problem = (
            f"drop_last=True drops {len(lost)} of the {len(sizes)} groups whole, since they have fewer than "
            f"{least} cells an epoch: {names}{'; ...' * (len(lost) > _MOST_NAMED)}. To keep them, "
            "leave drop_last out or lower the size. To do without them, use .subset()."
        )
    warn(problem)
