"""What "prepared" and "tokens" mean: as our stages, and as the scipy and numpy that a user would write."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

import cellpipes
from benchmarks.work import Output

GENES = 2000
PEAKS = 20_000
TOKENS = 2048


@cache
def chosen(key: str, width: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).permutation(width)[: PEAKS if key == "atac" else GENES])


@cache
def gene_scale(width: int) -> NDArray[np.float64]:
    """Stands for each gene's median count."""
    return np.random.default_rng(0).lognormal(0.5, 0.5, width)


def with_stages(pipe: cellpipes.Batches, output: Output) -> cellpipes.Batches:
    if output == "prepared":
        for key, features in pipe.var.items():
            pipe = pipe.binarize(key) if key == "atac" else pipe.normalize(key).log1p(key)
            pipe = pipe.select(key, chosen(key, len(features)))
        return pipe.densify()
    if output == "tokens":
        return pipe.tokenize("X", TOKENS, scale=gene_scale(len(pipe.var["X"])))
    return pipe if output == "sparse" else pipe.densify()


def prepare(rows: csr_matrix, key: str = "X") -> csr_matrix:
    """Take the features first, and only then scale and log, or binarize, which is scipy's fastest order."""
    kept = rows[:, chosen(key, rows.shape[1])]
    if key == "atac":
        kept.data[:] = 1  # The simulated matrices store no zeros.
        return kept
    totals = np.asarray(rows.sum(axis=1)).ravel()
    kept.data *= np.repeat(1e4 / np.maximum(totals, 1), np.diff(kept.indptr))
    np.log1p(kept.data, out=kept.data)
    return kept


def tokenize(matrix: csr_matrix, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """numpy's default sort is its fastest. It may order ties freely, and this scale makes next to none."""
    tokens, scale = np.full((len(rows), TOKENS), -1), gene_scale(matrix.shape[1])
    indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
    for place, row in enumerate(rows):
        columns = indices[indptr[row] : indptr[row + 1]]
        order = np.argsort(-data[indptr[row] : indptr[row + 1]] / scale[columns])[:TOKENS]
        tokens[place, : len(order)] = columns[order]
    return tokens


def agrees(output: Output, found: Any, rows: csr_matrix, key: str = "X") -> bool:
    """Compare dense values or tokens with those that follow from the rows' counts."""
    if output == "tokens":
        return np.array_equal(found, tokenize(rows, np.arange(rows.shape[0])))
    counts = rows.toarray()
    if output != "prepared":
        return np.array_equal(found, counts)
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    expected = counts != 0 if key == "atac" else np.log1p(counts / totals * 1e4)
    return np.allclose(found, expected[:, chosen(key, rows.shape[1])], rtol=1e-5, atol=0)
