"""Check the arguments of `tokenize`, `bin` and `mask_tokens`, and make their stages."""

from __future__ import annotations

import numbers
import operator
from typing import Any, Literal, SupportsIndex, TypeVar

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._engine.stage import Stage
from cellpipes._runtime.machine import require_batch_fits
from cellpipes._tokens.bin import BinStage
from cellpipes._tokens.format import TokenFormat
from cellpipes._tokens.mask import MaskTokensStage
from cellpipes._tokens.tokenize import TokenizeStage, token_bytes
from cellpipes._tokens.vocabulary import find_tables
from cellpipes._torch import datapipes
from cellpipes._torch.nodes import StageNode, feed_of, schema_of
from cellpipes._types import Array
from cellpipes._values.operations import PerFeature

S = TypeVar("S", bound=Stage)

# Models read some thousands of tokens, and a whole genome has 60,000 genes.
_MOST_TOKENS = 1 << 20
# Models use up to some hundreds, and every cell takes time for every bin.
_MOST_BINS = 1 << 14


def stages_of(pipe: IterDataPipe[Any], kind: type[S]) -> list[S]:
    """Return the stages of this kind in a pipe, on either side of third-party stages."""
    stages = (node._stage.value for node in datapipes.walk(pipe) if isinstance(node, StageNode))
    return [stage for stage in stages if isinstance(stage, kind)]


def tokenize_stage(
    pipe: IterDataPipe[Any],
    key: str,
    length: int,
    *,
    scale: object,
    pad: int,
    vocabulary: object,
    cls: int | None,
    eos: int | None,
    order: Literal["rank", "feature"],
    values: bool,
    pad_value: float,
    trim: bool,
) -> TokenizeStage:
    schema = schema_of(pipe)
    schema.require_matrix(key, "tokenize")
    cls, eos = (
        None if token is None else _token(name, token) for name, token in (("cls", cls), ("eos", eos))
    )
    if operator.index(length) < (shortest := 1 + (cls is not None) + (eos is not None)):
        counts = " It counts the special tokens." * (shortest > 1)
        raise ValueError(f"length must be {shortest} or more, not {length}.{counts}")
    if order not in ("rank", "feature"):
        raise ValueError(f'order must be "rank" or "feature", not {order!r}.')
    if order == "feature" and scale is not None:
        raise ValueError('scale only changes ranks, and order="feature" has none. Leave one of them out.')
    matrix = schema.matrices.get(key)
    table, divisors = find_tables(key, matrix, vocabulary, scale)
    if (
        values
        and table
        and table.has_shared_tokens()
        and any(s.out == key for s in stages_of(pipe, BinStage))
    ):
        raise ValueError(
            f"Some features of {key!r} share a token, and the sum of their bins would be no bin. "
            "Before .bin(), select one feature for each token."
        )
    form = TokenFormat(
        length=_integer("length", length),
        scale=divisors,
        pad=_integer("pad", pad),
        vocabulary=table,
        cls=cls,
        eos=eos,
        order=order,
        values=bool(values),
        pad_value=_number("pad_value", pad_value),
        trim=bool(trim),
    )
    if not trim:  # A trimmed batch is only as long as its longest cell.
        rows = (feed_of(pipe).batch_size or 1) * (matrix.origin.rows_per_cell if matrix else 1)
        _check_length(form, rows)
    width = matrix.width if matrix else None
    stage = TokenizeStage(key, form, width, ordinal=len(stages_of(pipe, TokenizeStage)))
    stage.refuse_taken(width, cls=cls, eos=eos)
    for new_key in stage.new_keys:
        schema.require_free(new_key, "tokenize")
    return stage


def _check_length(form: TokenFormat, rows: int) -> None:
    remedy = "Choose a shorter length, or pass trim=True to cut each batch to its longest cell."
    if form.length > _MOST_TOKENS:
        raise ValueError(f"length must be at most {_MOST_TOKENS:,}, not {form.length:,}. {remedy}")
    require_batch_fits(rows * token_bytes(form), f"{rows:,} cells of {form.length:,} tokens", remedy)


def bin_stage(pipe: IterDataPipe[Any], key: str, out: str, bins: int) -> BinStage:
    if not isinstance(bins, SupportsIndex) or not 3 <= operator.index(bins) <= _MOST_BINS:
        raise ValueError(
            f"bins must be an integer from 3 to {_MOST_BINS:,}, the zeros' bin included, not {bins!r}."
        )
    return BinStage(key, out, operator.index(bins), ordinal=len(stages_of(pipe, BinStage)))


def mask_stage(
    pipe: IterDataPipe[Any], key: str, share: float, token: float, values: bool, keep: float, randomize: float
) -> MaskTokensStage:
    makers = _tokenizers(pipe, key, values)
    schema_of(pipe).require_free(f"{key}_labels", "mask_tokens")
    share, keep, randomize = _share("share", share), _share("keep", keep), _share("randomize", randomize)
    if keep + randomize > 1:
        raise ValueError(
            f"keep and randomize are shares of the chosen tokens, but sum to {keep + randomize}."
        )
    if values and randomize:
        raise ValueError("randomize puts in other features' tokens, so it cannot go with values=True.")
    if values:
        token = _number("token", token)
    else:
        token = _token("token", token)
        for maker in makers:
            maker.refuse_taken(maker.width, token=token)
    others = (
        np.unique(np.concatenate([*map(_feature_tokens, makers)])) if randomize else np.empty(0, np.int64)
    )
    ordinal = len(stages_of(pipe, MaskTokensStage))
    return MaskTokensStage(
        key, share, token, bool(values), keep, randomize, PerFeature(others), makers[0].form, ordinal=ordinal
    )


def _tokenizers(pipe: IterDataPipe[Any], key: str, values: bool) -> list[TokenizeStage]:
    """Return the stages that made the tokens, which know the special ones. Joined pipes have one each."""
    every = stages_of(pipe, TokenizeStage)
    makers = [stage for stage in every if stage.key == key]
    if not makers:
        raise KeyError(
            f".mask_tokens({key!r}) must come after .tokenize({key!r}, ...). "
            f"The matrices that this pipe tokenizes are {[stage.key for stage in every]}."
        )
    if len({(stage.form.cls, stage.form.eos) for stage in makers}) > 1:
        raise ValueError(f"{key!r} is tokenized with different special tokens. Mask each pipe on its own.")
    if values and not all(stage.form.values for stage in makers):
        raise ValueError(f".mask_tokens(values=True) needs .tokenize({key!r}, ..., values=True) before it.")
    return makers


def _feature_tokens(stage: TokenizeStage) -> Array:
    if stage.form.vocabulary:
        return stage.form.vocabulary.tokens.values
    if stage.width is None:
        raise ValueError(
            f"randomize draws among the features of {stage.key!r}, which the pipe does not know."
        )
    return np.arange(stage.width, dtype=np.int64)


def _integer(name: str, value: object) -> int:
    if not isinstance(value, SupportsIndex):
        example = f" Write {name}=vocabulary[{value!r}]." * isinstance(value, str)
        raise TypeError(f"{name} must be a token's number, not {value!r}.{example}")
    if not -(1 << 63) <= (number := operator.index(value)) < 1 << 63:
        raise ValueError(f"{name} must fit in an int64, and {number} does not.")
    return number


def _token(name: str, value: object) -> int:
    if isinstance(value, bool) or (token := _integer(name, value)) < 0:
        raise ValueError(f"{name} must be a token's number, which is 0 or more, not {value}.")
    return token


def _number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)


def _share(name: str, value: object) -> float:
    if not 0 <= (share := _number(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}.")
    return share
