"""Geneformer's and scGPT's inputs: as our stages, and as the numpy that a user would write."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

import cellpipes
from benchmarks import recipes

PAD, MASK, CLS, EOS = range(4)
PAD_VALUE = -2
SCGPT_LENGTH = 1200
# The shares of 36,601 genes that the models know. scGPT's 60,000 symbols are taken to cover them all.
V1_SHARE, V2_SHARE = 0.69, 0.55

Arrays = dict[str, NDArray[Any]]


class Way(NamedTuple):
    """The same work twice. `plain` takes a matrix and the rows to use, so that it need copy none."""

    ours: Callable[[cellpipes.Batches], cellpipes.Batches]
    plain: Callable[[csr_matrix, NDArray[np.int64]], Arrays]


def made_up_tokens(width: int, share: float) -> NDArray[np.int64]:
    """Return each gene's token, or -1."""
    numbers = np.random.default_rng(1).permutation(width)
    return np.where(numbers < share * width, numbers + EOS + 1, -1)


def as_vocabulary(genes: pd.Index, tokens: NDArray[np.int64]) -> dict[str, int]:
    return dict(zip(genes[tokens >= 0], tokens[tokens >= 0].tolist(), strict=True))


def geneformer(genes: pd.Index, share: float, length: int, *, special: bool) -> Way:
    table, scale = made_up_tokens(len(genes), share), recipes.gene_scale(len(genes))
    options = {"vocabulary": as_vocabulary(genes, table), "scale": scale, "pad": PAD, "trim": True}
    options |= {"cls": CLS, "eos": EOS} if special else {}
    return Way(
        lambda pipe: pipe.tokenize("X", length, **options), partial(_rank, table, scale, length, special)
    )


def with_shared_tokens(genes: pd.Index) -> Way:
    """One gene in a hundred is an alias of another. scipy sums their columns by a product."""
    first = np.arange(len(genes))
    first[::100] = np.random.default_rng(2).integers(len(genes), size=len(first[::100]))
    table, scale = np.arange(len(genes)) + EOS + 1, recipes.gene_scale(len(genes))
    sums = csr_matrix((np.ones(len(genes), np.float32), (np.arange(len(genes)), first)), (len(genes),) * 2)
    options = {"vocabulary": as_vocabulary(genes, table[first]), "scale": scale[first], "pad": PAD}
    return Way(
        lambda pipe: pipe.tokenize("X", recipes.TOKENS, trim=True, **options),
        lambda x, rows: _rank(table, scale, recipes.TOKENS, False, x[rows] @ sums, np.arange(len(rows))),
    )


def _rank(
    table: NDArray[np.int64],
    scale: NDArray[np.float64],
    length: int,
    special: bool,
    matrix: csr_matrix,
    rows: NDArray[np.int64],
) -> Arrays:
    tokens, longest = np.zeros((len(rows), length), np.int64), 0
    for place, row in enumerate(rows):
        part = slice(matrix.indptr[row], matrix.indptr[row + 1])
        is_known = table[matrix.indices[part]] >= 0
        columns, values = matrix.indices[part][is_known], matrix.data[part][is_known]
        order = np.argsort(-values / scale[columns])[: length - 2 * special]
        tokens[place, special : special + len(order)] = table[columns[order]]
        if special:
            tokens[place, 0], tokens[place, len(order) + 1] = CLS, EOS
        longest = max(longest, len(order) + 2 * special)
    return {"X_tokens": tokens[:, :longest], "X_mask": tokens[:, :longest] != PAD}


def scgpt(genes: pd.Index, *, whole: bool) -> Way:
    """The whole chain, or its tokens alone, with no bins and no masks."""
    table, rng = made_up_tokens(len(genes), 1), np.random.default_rng(0)
    options = {"vocabulary": as_vocabulary(genes, table), "cls": CLS, "pad": PAD, "pad_value": PAD_VALUE}

    def tokenize(pipe: cellpipes.Batches) -> cellpipes.Batches:
        return pipe.tokenize("X", SCGPT_LENGTH, order="feature", values=True, **options)

    def plain(matrix: csr_matrix, rows: NDArray[np.int64]) -> Arrays:
        tokens = np.zeros((len(rows), SCGPT_LENGTH), np.int64)
        values = np.full(tokens.shape, PAD_VALUE, np.float32)
        tokens[:, 0] = CLS
        for place, row in enumerate(rows):
            part = slice(matrix.indptr[row], matrix.indptr[row + 1])
            columns, own = matrix.indices[part], _bin(matrix.data[part], rng) if whole else matrix.data[part]
            if len(own) >= SCGPT_LENGTH:
                kept = rng.choice(len(own), SCGPT_LENGTH - 1, replace=False, shuffle=False)
                columns, own = columns[kept], own[kept]
            tokens[place, 1 : len(own) + 1], values[place, 1 : len(own) + 1] = table[columns], own
        batch = {"X_tokens": tokens, "X_mask": tokens != PAD, "X_values": values}
        return mask(batch, rng, values=True) if whole else batch

    if not whole:
        return Way(tokenize, plain)
    return Way(lambda pipe: tokenize(pipe.bin("X")).mask_tokens("X", token=-1, values=True), plain)


def _bin(values: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
    """Sorting and interpolating is faster than `np.quantile`, which scGPT calls."""
    if not len(values):
        return values
    edges = np.interp(np.linspace(0, len(values) - 1, 50), np.arange(len(values)), np.sort(values))
    below, up_to = edges.searchsorted(values), edges.searchsorted(values, "right")
    return np.ceil(up_to - rng.random(len(values), np.float32) * (up_to - below))


def bin_rows(rows: csr_matrix | NDArray[np.float32], rng: np.random.Generator) -> Any:
    if scipy.sparse.issparse(rows):
        bins = np.concatenate([_bin(rows.data[start:end], rng) for start, end in pairwise(rows.indptr)])
        return csr_matrix((bins, rows.indices, rows.indptr), rows.shape)
    bins = np.zeros_like(rows)
    for row, out in zip(rows, bins, strict=True):
        columns = np.flatnonzero(row != 0)
        out[columns] = _bin(row[columns], rng)
    return bins


def mask(batch: Arrays, rng: np.random.Generator, *, values: bool = False, n_tokens: int = 0) -> Arrays:
    """With `n_tokens`, a tenth of the chosen tokens stay and a tenth become a random one, as for BERT."""
    key, token = ("X_values", -1) if values else ("X_tokens", MASK)
    draws = rng.random(batch[key].shape, np.float32)
    places = np.flatnonzero((draws < 0.15) & (batch["X_tokens"] > EOS))
    hidden, labels = batch[key].flatten(), np.full(draws.size, -100, batch[key].dtype)
    labels[places] = hidden[places]
    if n_tokens:
        own = draws.ravel()[places]
        swapped, places = places[own > 0.135], places[own < 0.12]
        hidden[swapped] = rng.integers(EOS + 1, n_tokens, len(swapped))
    hidden[places] = token
    return batch | {key: hidden.reshape(draws.shape), "X_labels": labels.reshape(draws.shape)}


def chains(genes: pd.Index) -> dict[str, Way]:
    return {
        "ranks": Way(
            partial(recipes.with_stages, output="tokens"),
            lambda matrix, rows: {"X_tokens": recipes.tokenize(matrix, rows)},
        ),
        "geneformer_v1": geneformer(genes, V1_SHARE, 2048, special=False),
        "geneformer_v2": (v2 := geneformer(genes, V2_SHARE, 4096, special=True)),
        "geneformer_masked": Way(
            lambda pipe: v2.ours(pipe).mask_tokens("X", token=MASK, keep=0.1, randomize=0.1),
            lambda x, rows: mask(v2.plain(x, rows), np.random.default_rng(rows[0]), n_tokens=len(genes)),
        ),
        "scgpt": scgpt(genes, whole=True),
    }
