"""`Batches.pca`: the leading eigenvectors of Z'Z, where Z is the matrix as the stages leave it, centred.

Z is dense, and is never made. It is the sum of sparse rows and of a *background*: what zeros become. That is
one row for each pattern of measured features, and is zero where a feature was not measured.
"""

from __future__ import annotations

import itertools
import numbers
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import listing
from cellpipes._imports import pd, scipy
from cellpipes._runtime.machine import format_bytes, free_memory
from cellpipes._runtime.resources import Resources
from cellpipes._statistics import products
from cellpipes._statistics.components import LANES, Components, DeferredScale, defer_scale
from cellpipes._statistics.features import (
    feature_names,
    label_rows,
    likely_width,
    pass_over_features,
    require_one_width,
)
from cellpipes._statistics.passes import Coverage, Pass, Reduction
from cellpipes._statistics.sums import HostRows
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._types import Array

_NAME = "pca"
# Up to this width, Z'Z is summed in one pass. It then takes 200 MB, and about ten seconds to decompose.
_MOST_FOR_ONE_PASS = 5000
# scipy's LOBPCG needs this many features for each component, and holds about this many copies of the result.
_FEATURES_PER_COMPONENT, _COPIES = 5, 25
# Iteration ends when each |Z'Z v - λ v| is below this share of the smallest λ, or of the largest, since
# rounding hides all that is smaller.
_RESIDUAL, _ROUNDING = 1e-4, 1e-10
_FIRST_STEPS, _MOST_PASSES = 4, 500
# Subtracting large means from sums of squares loses digits. With this much lost, Z'Z is summed again from
# centred rows.
_MOST_LOSS = 1e6
# A variance below these shares of the mean square is lost in float64's values, or in their sums of squares.
_UNSEEN_IN_VALUES, _UNSEEN_IN_SQUARES = 1e-27, 1e-11
# From this share of non-zeros, the kernel for dense rows is the faster.
_DENSE_SHARE = 0.4
# A thread's share of a batch must outweigh waking it.
_FEWEST_VALUES_IN_PART = 10_000
# Loadings that differ by less than this share count as equally large, lest rounding choose a sign.
_TIE = 1e-6


def pca(pipe: IterDataPipe[Any], key: str, n: int, center: bool, seed: int) -> Components:
    if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 1:
        raise ValueError(f"n must be a positive whole number of components, not {n!r}.")
    random = np.random.default_rng(int(seed))
    pipe, scale = defer_scale(pipe, key, is_only_use=True)
    over = pass_over_features(_NAME, key, pipe)
    over.arguments.update(n=int(n), center=bool(center), seed=int(seed))
    if over.schema.is_complete:
        _require_room(key, n, likely_width(over))
    summing = _SumColumns(over, scale, n)
    found = over.reduce(summing)
    if (n_cells := 0 if found is None else int(found.cells.sum())) < max(n + center, 2):
        raise ValueError(f"{n_cells} cells have {key!r}, which is too few for {n} components.")
    assert found is not None
    names = feature_names(pipe, over, len(found.totals))
    if not np.isfinite(found.squares).all():
        raise ValueError(
            f"{key!r} has NaN, infinite or huge values in {listing(names[~np.isfinite(found.squares)], 3)}. "
            "Leave those cells out with .subset(), or replace the values in a .map()."
        )
    patterns = summing.coverage.patterns_for(len(names))
    n_measured = np.einsum("p,pf->f", found.cells, patterns)
    of_zeros = np.zeros(len(names)) if scale is None else scale.of_zeros.values
    shift = -found.totals.sum(axis=1) / np.maximum(n_measured, 1) if center else of_zeros
    multiplying = _Multiply(over, scale, patterns * shift)

    with _one_blas_thread():
        values, vectors, total = _decompose(found, multiplying, n, random)
    order = np.argsort(-values, kind="stable")
    values, vectors = values[order].clip(min=0), vectors[:, order]
    largest = (np.abs(vectors) >= (1 - _TIE) * np.abs(vectors).max(axis=0)).argmax(axis=0)
    columns = pd.Index([f"PC{number}" for number in range(1, n + 1)])
    return Components(
        pd.DataFrame(vectors * np.sign(vectors[largest, np.arange(n)]), names, columns),
        pd.Series(np.where(n_measured > 0, of_zeros - shift, 0.0), names, name="mean"),
        pd.Series(values / (n_cells - 1), columns, name="variance"),
        pd.Series(values / total, columns, name="variance_ratio"),
    )


def _one_blas_thread() -> Any:
    """With several threads, the last bits of BLAS and LAPACK depend on their number."""
    import scipy.linalg  # noqa: F401 - Only a library that is loaded can be limited.
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def _takes_one_pass(n: int, width: int) -> bool:
    return width <= max(_MOST_FOR_ONE_PASS, _FEATURES_PER_COMPONENT * n)


def _require_room(key: str, n: int, width: int) -> None:
    if n > width:
        raise ValueError(
            f"{key!r} has {width} features, which is too few for {n} components. Pass a lower n."
        )
    needed = 8 * width * (3 * width if _takes_one_pass(n, width) else _COPIES * n)
    if needed > (free := free_memory()):
        raise MemoryError(
            f".pca() would take {format_bytes(needed)} for {n:,} components of {width:,} features, and "
            f"{format_bytes(free)} of memory is free. Pass a lower n, or keep fewer features with .select()."
        )


class _OverRows(Reduction[Any]):
    """Sums something of the sparse part of Z, as a tuple of arrays. The first has a row for each feature."""

    def __init__(self, over: Pass, scale: DeferredScale | None) -> None:
        self.over, self._scale, self.coverage = over, scale, Coverage(over)

    def prepare(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        rows, _, pattern_of, _ = label_rows(self.over, self.coverage, None, batch, info, resources)
        values = rows.data.astype(np.float64, copy=False)  # Products of float32 would be rounded.
        if (pattern_of < 0).any():
            values = np.where((pattern_of >= 0).repeat(np.diff(rows.indptr)), values, 0)
        rows = rows._replace(data=values)
        return self._prepare(rows if self._scale is None else self._scale.of_rows(rows), pattern_of)

    @abstractmethod
    def _prepare(self, rows: HostRows, pattern_of: Array) -> Any:
        """Go on from the sparse part, and each row's pattern, which is -1 if it lacks the matrix."""

    def merge(self, earlier: Any, later: Any) -> Any:
        require_one_width(len(later[0]), len(earlier[0]))
        for own, more in zip(earlier, later, strict=True):
            own += more
        return earlier


def _add_transposed(rows: HostRows, dense: Array, out: Array, part: slice) -> None:
    products.multiply_transposed(rows, dense, part.start, part.stop, np.empty(rows.n_rows, np.int64), out)


class _ColumnSums(NamedTuple):
    squares: Array
    # Features by patterns, and each pattern's number of cells.
    totals: Array
    cells: Array
    # The upper triangle of the sparse part's X'X. It is empty if that is too large.
    gram: Array


class _SumColumns(_OverRows):
    def __init__(self, over: Pass, scale: DeferredScale | None, n: int) -> None:
        super().__init__(over, scale)
        self._n, width = n, likely_width(over)
        self.n_bytes = 8 * width * (width * _takes_one_pass(n, width) + len(self.coverage.patterns) + 1)

    def _prepare(self, rows: HostRows, pattern_of: Array) -> Any:
        present, cells = np.unique(pattern_of[pattern_of >= 0], return_counts=True)
        is_member = np.equal.outer(pattern_of, present).astype(np.float64)
        totals, squares = np.zeros((rows.width, len(present))), np.zeros((rows.width, 1))
        _add_transposed(rows, is_member, totals, slice(0, rows.width))
        if _takes_one_pass(self._n, rows.width):
            return rows, present, cells, totals, 0, _gram_kernel(rows)
        with np.errstate(over="ignore"):  # It is reported once the pass is over.
            squared = rows._replace(data=rows.data**2)
        _add_transposed(squared, np.ones((rows.n_rows, 1)), squares, slice(0, rows.width))
        return rows, present, cells, totals, squares[:, 0], None

    def add(self, found: _ColumnSums | None, prepared: Any, resources: Resources) -> _ColumnSums:
        rows, present, cells, totals, squares, add_lines = prepared
        if found is None:
            if not self.over.schema.is_complete:
                _require_room(self.over.key, self._n, rows.width)
            shape, side = (rows.width, len(self.coverage.patterns)), rows.width if add_lines else 0
            cells_by_pattern = np.zeros(shape[1], np.int64)
            found = _ColumnSums(
                np.zeros(rows.width), np.zeros(shape), cells_by_pattern, np.zeros((side, side))
            )
        require_one_width(rows.width, len(found.squares))
        found.cells[present] += cells
        found.totals[:, present] += totals
        found.squares[:] += squares
        if add_lines:
            # Long and short lines of the triangle alternate, so that the threads get equal shares.
            lines, gram = (
                np.stack([np.arange(rows.width), np.arange(rows.width)[::-1]], 1).ravel(),
                found.gram,
            )
            parts = len(rows.data) // _FEWEST_VALUES_IN_PART
            resources.split(lambda part: add_lines(lines[part], gram), rows.width, parts)
            found.squares[:] = gram.diagonal()
        return found


def _gram_kernel(rows: HostRows) -> Callable[[Array, Array], None]:
    """Return a function that adds these rows to some lines of X'X."""
    shape = rows.n_rows, rows.width
    if rows.is_dense:
        dense = rows.data.reshape(shape)
    elif len(rows.data) > _DENSE_SHARE * rows.n_rows * rows.width:
        dense = scipy.sparse.csr_array((rows.data, rows.indices, rows.indptr), shape).toarray()
    else:
        places = scipy.sparse.csr_array((np.arange(len(rows.data)), rows.indices, rows.indptr), shape).tocsc()
        by_column = tuple(
            each.astype(np.int64, copy=False) for each in (places.indptr, places.indices, places.data)
        )
        return lambda lines, gram: products.add_sparse_gram(rows, by_column, lines, gram)
    return lambda lines, gram: products.add_dense_gram(dense, lines, gram)


class _Multiply(_OverRows):
    """Calling it takes a pass, and gives Z'Z times some vectors."""

    def __init__(self, over: Pass, scale: DeferredScale | None, background: Array) -> None:
        super().__init__(over, scale)
        self.background, self.n_passes = background, 0

    def __call__(self, vectors: Array) -> Array:
        count = vectors.shape[1]
        self._vectors = np.ascontiguousarray(np.pad(vectors, [(0, 0), (0, -count % LANES)]))
        # The last row is for cells that lack the matrix.
        self._offsets = np.pad(self.background @ self._vectors, [(0, 1), (0, 0)])
        self.n_bytes, self.n_passes = self._vectors.nbytes, self.n_passes + 1
        # Ranks on unlike CPUs round differently. If that sends them different ways, they must not go on.
        self.over.arguments["vectors"] = f"{count}, with the sum {vectors.sum():.3g}"
        if (found := self.over.reduce(self)) is None:
            raise ValueError(".pca() reads the pipe several times, but it gave its batches only once.")
        product, by_pattern = found
        return np.asarray(product[:, :count] + self.background.T @ by_pattern[:-1, :count])

    def _prepare(self, rows: HostRows, pattern_of: Array) -> Any:
        require_one_width(rows.width, len(self._vectors))
        scores = self._offsets[pattern_of]
        products.multiply(rows, self._vectors, np.zeros(rows.n_rows, np.int64), scores)
        return rows, pattern_of, scores

    def add(self, found: tuple[Array, Array] | None, prepared: Any, resources: Resources) -> Any:
        rows, pattern_of, scores = prepared
        product, by_pattern = found or (np.zeros_like(self._vectors), np.zeros_like(self._offsets))
        parts = len(rows.data) // _FEWEST_VALUES_IN_PART
        resources.split(lambda part: _add_transposed(rows, scores, product, part), rows.width, parts)
        for pattern in np.unique(pattern_of):
            by_pattern[pattern] += scores[pattern_of == pattern].sum(axis=0)
        return product, by_pattern


def _decompose(
    found: _ColumnSums, multiply: _Multiply, n: int, random: np.random.Generator
) -> tuple[Array, Array, float]:
    """Return the `n` largest eigenvalues of Z'Z, their vectors, and its trace."""
    background, gram, uncentred = multiply.background, found.gram, found.squares.sum()
    # With the sparse part S, Z'Z is S'S + half @ background + the transpose of that.
    half = found.totals + background.T * (found.cells / 2)
    total = uncentred + 2 * np.vdot(half.T, background)
    if gram.size and uncentred <= _MOST_LOSS * total:
        gram += np.hstack([half, background.T]) @ np.vstack([background, half.T])
    elif gram.size:
        gram = multiply(np.eye(len(gram)))
        total = gram.trace()
    # What is left of a constant matrix is rounding, in its centred values or in its sums of squares.
    if total <= uncentred * (_UNSEEN_IN_VALUES if gram.size else _UNSEEN_IN_SQUARES):
        raise ValueError(
            f"No feature of {multiply.over.key!r} varies, or so little that rounding hides it beside the "
            "means. If the means are large, subtract them in a .map()."
        )
    values, vectors = _leading(gram, n) if gram.size else _iterate(multiply, len(half), n, random)
    return values, vectors, total


def _leading(upper: Array, n: int) -> tuple[Array, Array]:
    """Return the `n` largest eigenvalues and their vectors. The matrix's upper triangle is overwritten."""
    from scipy.linalg import eigh

    values, vectors = eigh(upper.T, overwrite_a=True, subset_by_index=(len(upper) - n, len(upper) - 1))
    return values, vectors


def _iterate(multiply: _Multiply, width: int, n: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Run LOBPCG, which takes a pass for each step. A short run first tells the size of the eigenvalues."""
    from scipy.linalg import LinAlgWarning
    from scipy.sparse.linalg import lobpcg

    vectors, bound, most = random.standard_normal((width, n)), np.finfo(np.float64).tiny, _FIRST_STEPS
    for run in itertools.count():
        if run > 1:
            # LOBPCG breaks down if the rank of Z is below about 3 n. These vectors then span all its rows.
            reached = multiply(random.standard_normal((width, 4 * n)))
            basis = np.linalg.qr(np.hstack([vectors, reached]))[0]
            vectors = basis @ _leading(basis.T @ multiply(basis), n)[1]
        with warnings.catch_warnings(action="ignore", category=LinAlgWarning):
            # Its warnings say that it stopped early, which the residuals below show too.
            warnings.filterwarnings("ignore", "Exited|Failed at|eigh failed")
            values, vectors = lobpcg(multiply, vectors, tol=bound, maxiter=most)
        residual = np.linalg.norm(multiply(vectors) - vectors * values, axis=0).max()
        bound = max(_RESIDUAL * values.min(), _ROUNDING * values.max())
        if residual <= bound:
            return values, vectors
        if (most := _MOST_PASSES - multiply.n_passes) <= 0:
            break
    raise RuntimeError(
        f".pca() did not converge in {multiply.n_passes} passes: its residual is {residual / bound:.3g} "
        f"times the largest that it accepts. Pass a lower n, or keep at most {_MOST_FOR_ONE_PASS:,} "
        "features with .select(). A third-party stage must give the same batches in every pass."
    )
