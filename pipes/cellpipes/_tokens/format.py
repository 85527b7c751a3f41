"""How a cell becomes a sequence of tokens, as a plain description."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from cellpipes._rowpass.operations import PerFeature


class Vocabulary(NamedTuple):
    """Each token that a matrix's features have gets a slot, in the order of its first column."""

    # Each column's slot (int32), or -1 if it is dropped.
    slots: PerFeature
    # Each slot's token (int64).
    tokens: PerFeature

    def has_shared_tokens(self) -> bool:
        return bool(np.count_nonzero(self.slots.values >= 0) > len(self.tokens.values))


@dataclass(frozen=True, eq=False)
class TokenFormat:
    length: int
    # A divisor for each slot. With no vocabulary, each column is its own slot and its own token.
    scale: PerFeature | None
    pad: int
    vocabulary: Vocabulary | None
    cls: int | None
    eos: int | None
    order: Literal["rank", "feature"]
    values: bool
    pad_value: float
    trim: bool

    @property
    def n_special(self) -> int:
        return (self.cls is not None) + (self.eos is not None)

    @property
    def width(self) -> int | None:
        """The number of columns that its tables were made for, if it has any."""
        table = self.vocabulary.slots if self.vocabulary else self.scale
        return len(table.values) if table else None


class Tokens(NamedTuple):
    """The fields are named as the suffixes of their batch keys."""

    tokens: torch.Tensor
    mask: torch.Tensor
    values: torch.Tensor | None = None


def value_dtype(matrix_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if matrix_dtype == torch.float64 else torch.float32
