"""Writing each row's features as a sequence of tokens."""

from typing import NamedTuple

import numpy as np

from cellpipes._kernels.draws import DRAW_BITS, draw
from cellpipes._kernels.gather import NOT_CANONICAL, OUT_OF_RANGE, check_row, copy, sort_and_sum
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.ranking import SortSpace, rank
from cellpipes._types import Array

NO_TOKEN = -1


class Tables(NamedTuple):
    """An empty table changes nothing."""

    # Each column's slot, or -1 if it is dropped. The other two have an entry for each slot.
    slots: Array
    tokens: Array
    scale: Array


class Layout(NamedTuple):
    pad: int
    # Either may be `NO_TOKEN`.
    cls: int
    eos: int
    pad_value: float
    by_rank: bool


class Row(NamedTuple):
    """Room for the longest row's slots (int64) and values (float64)."""

    slots: Array
    values: Array
    # For `sort_and_sum`. `sums` is empty unless columns share a slot.
    bounds: Array
    marks: Array
    sums: Array


@inner_loop
def _keep(columns: Array, values: Array, slots: Array, row: Row) -> int:
    """Copy the entries that have a slot and are neither zero nor NaN. Return how many they are."""
    if not slots.size:  # Then most rows lose nothing, and a plain copy is vectorised.
        is_whole = True
        for k in range(columns.size):
            is_whole &= bool(abs(np.float64(values[k])) > 0)
        if is_whole:
            copy(columns, row.slots)
            copy(values, row.values)
            return columns.size
    size = np.uint64(0)
    for k in range(columns.size):
        slot = np.int64(slots[np.uint64(columns[k])]) if slots.size else np.int64(columns[k])
        value = np.float64(values[k])
        # Always writing, and then perhaps advancing, avoids a branch that cannot be predicted.
        row.slots[size], row.values[size] = slot, value
        size += np.uint64((slot >= 0) & (abs(value) > 0))
    return np.int64(size)  # type: ignore[return-value]


@inner_loop
def _sum_shared(row: Row, size: int, no_slots: Array) -> int:
    row.bounds[1] = size
    sort_and_sum(row.bounds, row.slots, row.values, row.marks, row.sums)
    return _keep(row.slots[: row.bounds[1]], row.values, no_slots, row)  # Values may have cancelled.


@inner_loop
def _order_by_rank(row: Row, size: int, scale: Array, space: SortSpace) -> None:
    scores = space.scores
    for k in range(size):
        scores[k] = scale[np.uint64(row.slots[k])] if scale.size else 1.0
    for k in range(size):
        scores[k] = row.values[k] / scores[k]
    rank(space, size)


@inner_loop
def _order_by_feature(row: Row, size: int, room: int, seed: int, number: int, space: SortSpace) -> None:
    """List the places in order. Of more than `room`, keep those with the smallest draws."""
    if size <= room:
        for k in range(size):
            space.order[k] = k
        return
    draws = space.scores[:size].view(np.int64)
    for k in range(size):
        draws[k] = draw(seed, number, row.slots[k])
    # Counting is vectorised, so finding the limit bit by bit is several times as fast as a sort.
    limit = (1 << DRAW_BITS) - 1
    for bit in range(DRAW_BITS - 1, -1, -1):
        lower, count = limit - (1 << bit), 0
        for k in range(size):
            count += draws[k] <= lower
        limit = lower if count >= room else limit
        if count == room:
            break
    kept = np.uint64(0)
    for k in range(size):
        space.order[kept] = k
        kept += np.uint64(draws[k] <= limit)


@inner_loop
def _fill(target: Array, value: float) -> None:
    for k in range(target.size):
        target[k] = value


@inner_loop
def _write_tokens(row: Row, order: Array, table: Array, layout: Layout, tokens: Array) -> None:
    first = int(layout.cls != NO_TOKEN)
    last = first + order.size
    end, genes = last + (layout.eos != NO_TOKEN), tokens[first:last]
    for k in range(order.size):
        slot = row.slots[order[k]]
        genes[k] = table[np.uint64(slot)] if table.size else slot
    _fill(tokens[:first], layout.cls)
    _fill(tokens[last:end], layout.eos)
    _fill(tokens[end:], layout.pad)


@inner_loop
def _write_values(row: Row, order: Array, layout: Layout, values: Array) -> None:
    first = int(layout.cls != NO_TOKEN)
    genes = values[first:]
    for k in range(order.size):
        genes[k] = row.values[order[k]]
    _fill(values[:first], layout.pad_value)
    _fill(genes[order.size :], layout.pad_value)


@loop
def tokenize_rows(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    width: int,
    tables: Tables,
    layout: Layout,
    seed: int,
    row: Row,
    space: SortSpace,
    tokens: Array,
    mask: Array,
    values: Array,
) -> int:
    """Fill `tokens`, `mask` and, unless it is empty, `values`.

    Return the length of the longest sequence, or -1 if a column is out of range.
    """
    n_special = int(layout.cls != NO_TOKEN) + int(layout.eos != NO_TOKEN)
    room, longest = tokens.shape[1] - n_special, 0
    for i in range(starts.size):
        columns = indices[starts[i] : ends[i]]
        if check_row(columns, width) & OUT_OF_RANGE:
            return -1
        size = _keep(columns, data[starts[i] : ends[i]], tables.slots, row)
        if row.sums.size and check_row(row.slots[:size], row.sums.size) & NOT_CANONICAL:
            size = _sum_shared(row, size, tables.slots[:0])
        if layout.by_rank:
            _order_by_rank(row, size, tables.scale, space)
        else:
            _order_by_feature(row, size, room, seed, i, space)
        order = space.order[: min(size, room)]
        _write_tokens(row, order, tables.tokens, layout, tokens[i])
        if values.size:
            _write_values(row, order, layout, values[i])
        end, own_mask = order.size + n_special, mask[i]
        for k in range(own_mask.size):
            own_mask[k] = k < end
        longest = max(longest, end)
    return longest
