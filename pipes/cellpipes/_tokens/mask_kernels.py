"""Hiding some of a batch's tokens or values, for a model to predict."""

from typing import NamedTuple

import numpy as np

from cellpipes._kernels.draws import draw, one_of
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._types import Array

# The label that torch's losses ignore.
NO_LABEL = -100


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
