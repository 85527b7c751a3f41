"""The stage that turns each cell into a sequence of tokens.

A matrix's rows as sequences of tokens, by a kernel on the CPU.

A matrix's rows as sequences of tokens, by torch operations. Only trimming waits for the device.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._kernels.ranking import sort_space
from cellpipes._matrix.matrix import refuse_columns
from cellpipes._plan.seeds import digest
from cellpipes._rowpass.operations import require_width
from cellpipes._rowpass.transforms import AnyMatrix, spans_of, suits_kernels
from cellpipes._runtime.resources import Resources
from cellpipes._stages.drawing import DrawingStage
from cellpipes._stages.schema import Schema, matrix_at
from cellpipes._tokens.flat_rows import FlatRows, draw
from cellpipes._tokens.format import TokenFormat, Tokens, Vocabulary, value_dtype
from cellpipes._tokens.kernels import NO_TOKEN, Layout, Row, Tables, tokenize_rows
from cellpipes._types import Array
from cellpipes._values.containers import with_items
from cellpipes._values.tensors import NUMPY_FLOATS, output_allocator, output_tensor


def token_bytes(form: TokenFormat) -> int:
    """Return the most that a cell's sequence takes. A token and its mask take 9 bytes, and a value 4."""
    return (9 + 4 * form.values) * form.length


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeStage(DrawingStage):
    key: str
    form: TokenFormat
    # The matrix's number of features, if the pipe knows it.
    width: int | None

    name = "tokenize"

    def __repr__(self) -> str:
        return f"tokenize({self.key!r}, {self.form.length})"

    def identity(self) -> str:
        form = self.form
        options = {
            "vocabulary": form.vocabulary and digest(np.concatenate([t.values for t in form.vocabulary])),
            "cls": form.cls,
            "eos": form.eos,
            "order": None if form.order == "rank" else form.order,
            "values": form.pad_value if form.values else None,
            "trim": form.trim or None,
        }
        # An option at its default adds nothing, so that checkpoints from before it existed still match.
        given = "".join(f":{name}={value}" for name, value in options.items() if value is not None)
        scale = digest(form.scale.values) if form.scale else ""
        return f"tokenize:{self.key}:{form.length}:{form.pad}:{scale}{given}"

    @property
    def new_keys(self) -> list[str]:
        return [f"{self.key}_{suffix}" for suffix in ("tokens", "mask", *["values"] * self.form.values)]

    def schema_after(self, schema: Schema) -> Schema:
        return schema.with_keys(*self.new_keys, row_bytes=token_bytes(self.form))

    def refuse_taken(self, width: int | None, **special: int | None) -> None:
        """Refuse special tokens that a model could not tell from a feature's."""
        taken = self.form.vocabulary.tokens.values if self.form.vocabulary else range(width or 0)
        for name, token in special.items():
            if token is not None and token in taken:
                raise ValueError(
                    f"{name}={token} is also the token of a feature of {self.key!r}. Choose one that no "
                    f"feature has, such as {taken.stop if isinstance(taken, range) else taken.max() + 1}."
                )

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix, form = matrix_at(batch, self.key, self.name), self.form
        require_width(matrix.shape[1], form.width, repr(self))
        if matrix.shape[1] != self.width:
            self.refuse_taken(matrix.shape[1], cls=form.cls, eos=form.eos)
        made = tokenize(matrix, form, self.seed(info), self.with_pinning(resources))
        return with_items(batch, dict(zip(self.new_keys, made, strict=False)))


def tokenize(matrix: AnyMatrix, form: TokenFormat, seed: int, resources: Resources) -> Tokens:
    if not suits_kernels(matrix):
        return tokenize_with_torch(matrix, form, seed)
    spans, allocate = spans_of(matrix), output_allocator(resources)
    most_entries = int((spans.ends - spans.starts).max(initial=0))
    length = min(form.length, max(most_entries + form.n_special, 1)) if form.trim else form.length
    tokens, mask = (allocate((len(matrix), length), np.dtype(kind)) for kind in (np.int64, bool))
    floats = NUMPY_FLOATS[value_dtype(matrix.dtype)]
    values = allocate(tokens.shape, floats) if form.values else np.empty((0, 0), floats)
    scratch = _row_space(form, most_entries), sort_space(most_entries)
    longest = tokenize_rows(
        *spans[:4], matrix.shape[1], _tables(form), _layout(form), seed, *scratch, tokens, mask, values
    )
    if longest < 0:
        refuse_columns(spans, matrix.shape[1], "A matrix in the batch")
    results = [tokens, mask, values] if form.values else [tokens, mask]
    if form.trim and max(longest, 1) < length:  # Some of the longest row's entries have no token.
        results = [_trimmed(result, max(longest, 1), resources) for result in results]
    return Tokens(*(output_tensor(result, resources) for result in results))


def _tables(form: TokenFormat) -> Tables:
    scale = form.scale.values if form.scale else np.empty(0)
    if form.vocabulary is None:
        return Tables(np.empty(0, np.int32), np.empty(0, np.int64), scale)
    return Tables(form.vocabulary.slots.values, form.vocabulary.tokens.values, scale)


def _layout(form: TokenFormat) -> Layout:
    cls, eos = (NO_TOKEN if token is None else token for token in (form.cls, form.eos))
    return Layout(form.pad, cls, eos, form.pad_value, form.order == "rank")


def _row_space(form: TokenFormat, size: int) -> Row:
    vocabulary = form.vocabulary
    n_sums = len(vocabulary.tokens.values) if vocabulary and vocabulary.has_shared_tokens() else 0
    marks = np.zeros(-(-n_sums // 64), np.uint64)
    return Row(np.empty(size, np.int64), np.empty(size), np.zeros(2, np.int64), marks, np.empty(n_sums))


def _trimmed(result: Array, length: int, resources: Resources) -> Array:
    """Return a contiguous copy, since models call `view` on their inputs."""
    trimmed = output_allocator(resources)((len(result), length), result.dtype)
    trimmed[...] = result[:, :length]
    return trimmed


def tokenize_with_torch(matrix: AnyMatrix, form: TokenFormat, seed: int) -> Tokens:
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
