"""A matrix's rows as sequences of tokens, by a kernel on the CPU."""

import numpy as np

from cellpipes._kernels.ranking import sort_space
from cellpipes._matrix.matrix import refuse_columns
from cellpipes._runtime.resources import Resources
from cellpipes._tokens import with_torch
from cellpipes._tokens.format import TokenFormat, Tokens, value_dtype
from cellpipes._tokens.kernels import NO_TOKEN, Layout, Row, Tables, tokenize_rows
from cellpipes._types import Array
from cellpipes._values.tensors import NUMPY_FLOATS, output_allocator, output_tensor
from cellpipes._values.transforms import AnyMatrix, spans_of, suits_kernels


def tokenize(matrix: AnyMatrix, form: TokenFormat, seed: int, resources: Resources) -> Tokens:
    if not suits_kernels(matrix):
        return with_torch.tokenize(matrix, form, seed)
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
