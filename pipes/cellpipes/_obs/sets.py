"""From the arguments of `Cells.batch_sets` to a plan."""

from collections.abc import Sequence
from dataclasses import replace

from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection
from cellpipes._obs.choosing import check_batch_size, positive
from cellpipes._plan.batching import Batching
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
        order = Order(window=choose_stored_window(selection.read_cost()), automatic=frozenset({"window"}))
    elif "block" in order.automatic:
        # No window mixes the cells of a set afterwards, so with blocks it would be a run of rows.
        order = replace(order, block=1)
    groups, names = selection.groups(by)
    selection.require_labels(by, "by=")
    return Plan(len(selection), order, Batching(sets * size, drop_last, 1, groups, names, set_size=size))
