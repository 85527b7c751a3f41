"""A matrix's rows as sequences of tokens, by torch operations. Only trimming waits for the device."""

import torch

from cellpipes._tokens.flat_rows import FlatRows, draw
from cellpipes._tokens.format import TokenFormat, Tokens, Vocabulary, value_dtype
from cellpipes._values.transforms import AnyMatrix


def tokenize(matrix: AnyMatrix, form: TokenFormat, seed: int) -> Tokens:
    flat, device = FlatRows.of(matrix), matrix.device
    if form.vocabulary is not None:
        flat = _in_slots(flat, form.vocabulary)
    order, is_kept = _choose(flat, form, seed)
    places, counts = flat.count_in_rows(is_kept)
    first, lengths, length = int(form.cls is not None), counts + form.n_special, form.length
    if form.trim:
        length = int(torch.nn.functional.pad(lengths, (0, 1), value=1).max())
    # What is not kept goes to a spare row, as padding does, which spares the host a count of what is.
    rows = flat.rows.where(is_kept, len(matrix))
    places = (places + first).where(is_kept, 0)

    def lay_out(entries: torch.Tensor, pad: float) -> torch.Tensor:
        return entries.new_full((len(matrix) + 1, length), pad).index_put_((rows, places), entries)[:-1]

    slots = flat.columns[order]
    tokens = lay_out(form.vocabulary.tokens.on(device)[slots] if form.vocabulary else slots, form.pad)
    if form.cls is not None:
        tokens[:, 0].fill_(form.cls)
    if form.eos is not None:
        tokens.scatter_(1, lengths[:, None] - 1, form.eos)
    values = (
        lay_out(flat.values[order].to(value_dtype(matrix.dtype)), form.pad_value) if form.values else None
    )
    return Tokens(tokens, torch.arange(length, device=device) < lengths[:, None], values)


def _in_slots(flat: FlatRows, vocabulary: Vocabulary) -> FlatRows:
    """Put slots in the place of columns. An entry that is dropped, or added to another, becomes zero."""
    slots = vocabulary.slots.on(flat.columns.device)[flat.columns].long()
    values = flat.values.where((slots >= 0) & ~flat.values.isnan(), 0)
    slots = slots.clamp(min=0)
    if vocabulary.has_shared_tokens():
        order = flat.order_by(slots)
        slots, values = slots[order], values[order]
        is_first = torch.ones_like(slots, dtype=torch.bool)
        is_first[1:] = (slots[1:] != slots[:-1]) | (flat.rows[1:] != flat.rows[:-1])
        groups = is_first.cumsum(0) - 1
        values = torch.zeros_like(values).index_add_(0, groups, values)[groups].where(is_first, 0)
    return flat._replace(columns=slots, values=values)


def _choose(flat: FlatRows, form: TokenFormat, seed: int) -> tuple[torch.Tensor | slice, torch.Tensor]:
    """Return the order of the entries, and which of them, in that order, become tokens."""
    if form.order == "feature":
        keys = draw(seed, flat.rows, flat.columns)
    else:
        scores = flat.values / form.scale.on(flat.values.device)[flat.columns] if form.scale else flat.values
        keys = 0.0 - scores  # Unlike negation, this gives both zeros one sign.
    order = flat.order_by(keys)
    is_counted = (flat.values.abs() > 0)[order]
    is_kept = is_counted & (flat.count_in_rows(is_counted)[0] < form.length - form.n_special)
    is_kept &= flat.rows < len(flat.indptr) - 1
    if form.order == "feature":
        return slice(None), torch.empty_like(is_kept).scatter_(0, order, is_kept)
    return order, is_kept
