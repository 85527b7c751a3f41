"""The CPU kernels of `tokenize`, `mask_tokens` and `bin`, in that order."""

from typing import NamedTuple

import numpy as np

from cellpipes._kernels.draws import DRAW_BITS, Spans, draw, one_of
from cellpipes._kernels.gather import OUT_OF_RANGE, check_row, copy
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.ranking import SortSpace, rank, sort_space
from cellpipes._types import Array

NO_TOKEN = -1
# The label that torch's losses ignore.
NO_LABEL = -100
# Infinities count as this, so that the difference of any two values is finite.
_LARGEST = np.finfo(np.float64).max / 2
# Counts below this are tallied. Walking a longer tally takes as long as sorting a usual cell.
_TALLY_SIZE = 1 << 11
# Most counts are 1. With several counters for each, an addition need not wait for the one before.
_LANES = 4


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


def row_space(longest: int) -> Row:
    return Row(np.empty(longest, np.int64), np.empty(longest))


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
    spans: Spans,
    width: int,
    tables: Tables,
    layout: Layout,
    seed: int,
    row: Row,
    space: SortSpace,
    out: tuple[Array, Array, Array],
) -> int:
    """Fill `out`: the tokens, their mask and, unless that array is empty, their values.

    Return the length of the longest sequence, or -1 if a column is out of range.
    """
    starts, ends, indices, data = spans
    tokens, mask, values = out
    n_special = int(layout.cls != NO_TOKEN) + int(layout.eos != NO_TOKEN)
    room, longest = tokens.shape[1] - n_special, 0
    for i in range(starts.size):
        columns = indices[starts[i] : ends[i]]
        if check_row(columns, width) & OUT_OF_RANGE:
            return -1
        size = _keep(columns, data[starts[i] : ends[i]], tables.slots, row)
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


class Limits(NamedTuple):
    """A place whose draw is below `chosen` gets a label. The other two limits are no higher."""

    chosen: int
    # Below this it gets the mask token or a random one, and below `masked` the mask token.
    changed: int
    masked: int


@inner_loop
def _randomize(labels: Array, random_tokens: Array, limits: Limits, seed: int, row: int, out: Array) -> None:
    for k in range(labels.size):
        if labels[k] == NO_LABEL:
            continue
        drawn = draw(seed, row, k)
        if (drawn >= limits.masked) & (drawn < limits.changed):
            out[k] = random_tokens[np.uint64(one_of(random_tokens.size, drawn))]


@loop
def mask_rows(
    tokens: Array,
    is_real: Array,
    cls: int,
    eos: int,
    source: Array,
    fill: float,
    random_tokens: Array,
    limits: Limits,
    seed: int,
    out: Array,
    labels: Array,
) -> None:
    """Copy `source`, which is the tokens or their values, to `out` with some places hidden."""
    for i in range(tokens.shape[0]):
        own_tokens, own_real, own_source = tokens[i], is_real[i], source[i]
        own_out, own_labels = out[i], labels[i]
        for k in range(own_tokens.size):
            is_gene = own_real[k] & (own_tokens[k] != cls) & (own_tokens[k] != eos)
            drawn, value = draw(seed, i, k), own_source[k]
            own_labels[k] = value if is_gene & (drawn < limits.chosen) else NO_LABEL
            own_out[k] = fill if is_gene & (drawn < limits.masked) else value
        if limits.changed > limits.masked:  # Apart, so that the loop above is vectorised.
            _randomize(own_labels, random_tokens, limits, seed, i, own_out)


class BinSpace(NamedTuple):
    """Working memory for one row."""

    # Those of its entries that are neither zero nor NaN.
    places: Array
    values: Array
    ascending: Array
    edges: Array
    # These three go by count. `below` and `up_to` are numbers of edges.
    tally: Array
    below: Array
    up_to: Array
    sort: SortSpace


def bin_space(longest: int, n_edges: int) -> BinSpace:
    """Return room for rows of up to `longest` entries."""
    (values, ascending), (below, up_to) = np.empty((2, longest)), np.empty((2, _TALLY_SIZE), np.int32)
    tally = np.empty(_TALLY_SIZE * _LANES, np.int32)
    places, edges = np.empty(longest, np.uint32), np.empty(n_edges)
    return BinSpace(places, values, ascending, edges, tally, below, up_to, sort_space(longest))


@inner_loop
def _find_edges(ascending: Array, levels: Array, edges: Array) -> None:
    """Do as `np.quantile`, with its very arithmetic: an edge that rounds onto a value changes its bin."""
    last = ascending.size - 1
    for j in range(levels.size):
        position = last * levels[j]
        before = int(position)
        low, high = ascending[before], ascending[min(before + 1, last)]
        share = position - before
        edges[j] = low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


@inner_loop
def _count_edges(edges: Array, value: float, below: int, up_to: int) -> tuple[int, int]:
    """Return the numbers of edges below `value` and up to it, going on from those of a lower value."""
    while below < edges.size and edges[below] < value:
        below += 1
    while up_to < edges.size and edges[up_to] <= value:
        up_to += 1
    return below, up_to


@inner_loop
def _choose_bin(below: int, up_to: int, drawn: np.int64) -> np.int64:
    """A value that equals several edges gets one of their bins at random."""
    return up_to - one_of(up_to - below, drawn)


@inner_loop
def _highest_count(stored: Array) -> int:
    """Return the highest value, or -1 unless all are whole numbers that a tally has room for."""
    are_counts = True
    for k in range(stored.size):
        value = np.float64(stored[k])
        are_counts &= (value >= 0) & (value < _TALLY_SIZE) & (value == np.floor(value))
    if not are_counts:
        return -1
    highest = np.int32(0)
    for k in range(stored.size):
        highest = max(highest, np.int32(stored[k]))
    return int(highest)


@inner_loop
def _bin_by_tally(
    columns: Array,
    stored: Array,
    highest: int,
    levels: Array,
    seed: int,
    row: int,
    space: BinSpace,
    out: Array,
) -> None:
    """Counts need no sort."""
    tally = space.tally[: (highest + 1) * _LANES]
    for k in range(tally.size):
        tally[k] = 0
    for k in range(stored.size):
        tally[np.uint64(np.int32(stored[k]) * _LANES + (k & _LANES - 1))] += 1
    ascending, edges, size = space.ascending, space.edges, 0
    for count in range(1, highest + 1):
        times = 0
        for lane in range(_LANES):
            times += tally[count * _LANES + lane]
        run = ascending[size : size + times]
        for k in range(run.size):
            run[k] = count
        size += times
    _find_edges(ascending[:size], levels, edges)
    all_below, all_up_to, below, up_to = space.below, space.up_to, 0, 0
    for count in range(highest + 1):  # No edge is below 1, so zeros get the bin 0.
        below, up_to = _count_edges(edges, count, below, up_to)
        all_below[count], all_up_to[count] = below, up_to
    draws = ascending.view(np.int64)
    for k in range(stored.size):  # Apart, so that it is vectorised.
        draws[k] = draw(seed, row, np.int64(columns[k]))
    for k in range(stored.size):
        own = np.uint32(stored[k])
        out[k] = _choose_bin(all_below[own], all_up_to[own], draws[k])


@inner_loop
def _bin_by_sorting(
    columns: Array, stored: Array, levels: Array, seed: int, row: int, space: BinSpace, out: Array
) -> None:
    places, values, ascending, edges, size = space.places, space.values, space.ascending, space.edges, 0
    for k in range(stored.size):
        value = np.float64(stored[k])
        out[k], places[np.uint64(size)], values[np.uint64(size)] = value, k, value
        size += int(abs(value) > 0)
    if not size:
        return
    scores, order = space.sort.scores, space.sort.order
    for k in range(size):
        values[k] = min(max(values[k], -_LARGEST), _LARGEST)
        scores[k] = -values[k]
    rank(space.sort, size)
    for k in range(size):
        ascending[k] = values[order[k]]
    _find_edges(ascending[:size], levels, edges)
    below, up_to, previous = 0, 0, -np.inf
    for k in range(size):
        if ascending[k] != previous:
            previous = ascending[k]
            below, up_to = _count_edges(edges, previous, below, up_to)
        place = places[order[k]]
        out[place] = _choose_bin(below, up_to, draw(seed, row, np.int64(columns[place])))


@loop
def bin_rows(spans: Spans, levels: Array, seed: int, space: BinSpace, out: Array) -> None:
    """Write the bin of each of `data` to `out`. Zeros and NaN stay as they are."""
    starts, ends, indices, data = spans
    for i in range(starts.size):
        columns, stored, own_out = indices[starts[i] : ends[i]], data[starts[i] : ends[i]], out[starts[i] :]
        highest = _highest_count(stored)
        if highest > 0:
            _bin_by_tally(columns, stored, highest, levels, seed, i, space, own_out)
        else:
            _bin_by_sorting(columns, stored, levels, seed, i, space, own_out)
