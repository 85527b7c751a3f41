"""`Batches.pca`: the leading eigenvectors of Z'Z, where Z is the matrix as the stages leave it, centred.

Z is dense, and is never made. It is the sum of sparse rows and of a *background*: what zeros become. That is
one row for each pattern of measured features, and is zero where a feature was not measured.
"""

from __future__ import annotations

import itertools
import numbers
import warnings
from abc import abstractmethod
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import listing
from cellpipes._imports import pd
from cellpipes._runtime.machine import format_bytes, free_memory
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._statistics import products
from cellpipes._statistics.components import Components, DeferredScale, defer_scale
from cellpipes._statistics.features import feature_names, likely_width, pass_over_features, require_one_width
from cellpipes._statistics.labels import Coverage, label_rows
from cellpipes._statistics.passes import Pass, Reduction
from cellpipes._statistics.sums import HostRows
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._types import Array

_NAME = "pca"
# Up to this width, Z'Z is summed in one pass. It then takes 200 MB, and about ten seconds to decompose.
_MOST_FOR_ONE_PASS = 5000
# scipy's LOBPCG needs this many features for each vector, and holds up to this many copies of its vectors.
_FEATURES_PER_VECTOR, _COPIES = 5, 20
# Iteration ends when each |Z'Z v - λ v| is below this share of the smallest λ, or of the largest, since
# rounding hides all that is smaller.
_RESIDUAL, _ROUNDING = 1e-4, 1e-10
_FIRST_STEPS, _MOST_PASSES, _FEWEST_SPARE = 4, 500, 12
# Subtracting large means from sums of squares loses digits. With this much lost, Z'Z is summed again from
# centred rows.
_MOST_LOSS = 1e6
# A variance below these shares of the mean square is lost in float64's values, or in their sums of squares.
_UNSEEN_IN_VALUES, _UNSEEN_IN_SQUARES = 1e-27, 1e-11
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
    names = feature_names(pipe, over, len(found.squares))
    if not np.isfinite(found.squares).all():
        raise ValueError(
            f"{key!r} has NaN, infinite or huge values in {listing(names[~np.isfinite(found.squares)], 3)}. "
            "Leave those cells out with .subset(), or replace the values in a .map()."
        )
    patterns = summing.coverage.patterns_for(len(names))
    n_measured = np.einsum("p,pf->f", found.cells, patterns)
    of_zeros = np.zeros(len(names)) if scale is None else scale.of_zeros.values
    shift = -found.totals.sum(axis=0) / np.maximum(n_measured, 1) if center else of_zeros
    multiplying = _Multiply(over, scale, patterns * shift)

    with _one_blas_thread():
        values, vectors, total = _decompose(found, summing.order(len(names)), multiplying, n, random)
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
    return width <= max(_MOST_FOR_ONE_PASS, _FEATURES_PER_VECTOR * _n_vectors(n))


def _n_vectors(n: int) -> int:
    """Spare vectors let the `n` wanted ones converge in a third of the steps."""
    return n + max(n // 4, _FEWEST_SPARE)


def _require_room(key: str, n: int, width: int) -> None:
    if n > width:
        raise ValueError(
            f"{key!r} has {width} features, which is too few for {n} components. Pass a lower n."
        )
    needed = 8 * width * (2 * width if _takes_one_pass(n, width) else _COPIES * _n_vectors(n))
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
        if (pattern_of < 0).any():
            rows = rows._replace(data=np.where((pattern_of >= 0).repeat(np.diff(rows.indptr)), rows.data, 0))
        rows = rows if self._scale is None else self._scale.of_rows(rows)
        return self._prepare(rows, pattern_of.astype(np.int64), resources)

    @abstractmethod
    def _prepare(self, rows: HostRows, pattern_of: Array, resources: Resources) -> Any:
        """Go on from the sparse part, and each row's pattern, which is -1 if it lacks the matrix."""

    def merge(self, earlier: Any, later: Any) -> Any:
        require_one_width(len(later[0]), len(earlier[0]))
        for own, more in zip(earlier, later, strict=True):
            own += more
        return earlier


class _ColumnSums(NamedTuple):
    squares: Array
    # Patterns by features, and each pattern's number of cells.
    totals: Array
    cells: Array
    # The sparse part's X'X, as `products.add_gram` keeps it. It is empty if that is too large.
    gram: Array


class _SumColumns(_OverRows):
    def __init__(self, over: Pass, scale: DeferredScale | None, n: int) -> None:
        super().__init__(over, scale)
        self._n, width = n, likely_width(over)
        self.n_bytes = 8 * width * (width * _takes_one_pass(n, width) + len(self.coverage.patterns) + 1)
        self._order = None
        if over.schema.is_complete and _takes_one_pass(n, width):
            # The first batch tells which columns are dense. Their order changes the speed, and no bit.
            with closing(over.batches((), range(1), 1)) as batches:
                for batch in itertools.islice(batches, 1):
                    counts = np.bincount(over.host_rows(batch, DEFAULT_RESOURCES).indices, minlength=width)
                    self._order = np.argsort(-counts, kind="stable")

    def order(self, width: int) -> Array:
        return np.arange(width) if self._order is None else self._order

    def _prepare(self, rows: HostRows, pattern_of: Array, resources: Resources) -> Any:
        present, places, cells = np.unique(pattern_of, return_inverse=True, return_counts=True)
        squares, totals = np.zeros(rows.width), np.zeros((len(present), rows.width))
        products.sum_columns(rows, places, totals, squares)
        blocks = None
        if _takes_one_pass(self._n, rows.width):
            blocks = (
                np.zeros((-(-rows.n_rows // products.BLOCK_ROWS), rows.width + 1), np.int64),
                resources.allocate(rows.data.shape, np.dtype(np.uint16)),
                resources.allocate(rows.data.shape, rows.data.dtype),
            )
            products.transpose_blocks(rows, np.argsort(self.order(rows.width)), *blocks)
        counts = present >= 0
        return squares, present[counts], totals[counts], cells[counts], blocks

    def add(self, found: _ColumnSums | None, prepared: Any, resources: Resources) -> _ColumnSums:
        squares, present, totals, cells, blocks = prepared
        width, n_patterns = len(squares), len(self.coverage.patterns)
        n_strips = -(-width // products.STRIP) if blocks else 0
        if found is None:
            if not self.over.schema.is_complete:
                _require_room(self.over.key, self._n, width)
            gram = products.aligned_zeros(n_strips, width, products.STRIP)
            found = _ColumnSums(
                np.zeros(width), np.zeros((n_patterns, width)), np.zeros(n_patterns, int), gram
            )
        require_one_width(width, len(found.squares))
        found.squares[:] += squares
        found.totals[present] += totals
        found.cells[present] += cells
        if blocks:
            # Long and short strips of the triangle alternate, so that the threads get equal shares.
            strips, gram = np.stack([np.arange(n_strips), np.arange(n_strips)[::-1]], 1).ravel(), found.gram
            ends, rows, values = blocks

            def add_strips(part: slice) -> None:
                panel = products.aligned_zeros(products.BLOCK_ROWS, products.STRIP)
                products.add_gram(ends, rows, values, strips[part], panel, gram)

            resources.split(add_strips, n_strips, len(values) // _FEWEST_VALUES_IN_PART)
        return found


class _Multiply(_OverRows):
    """Calling it takes a pass, and gives Z'Z times some vectors."""

    def __init__(self, over: Pass, scale: DeferredScale | None, background: Array) -> None:
        super().__init__(over, scale)
        self.background, self.n_passes = background, 0

    def __call__(self, vectors: Array) -> Array:
        count = vectors.shape[1]
        self._vectors = products.in_strips(vectors)
        # The last row is for cells that lack the matrix.
        self._offsets = np.pad(self.background @ self._vectors, [(0, 1), (0, 0)])
        self.n_bytes, self.n_passes = self._vectors.nbytes, self.n_passes + 1
        # Ranks on unlike CPUs round differently. If that sends them different ways, they must not go on.
        self.over.arguments["vectors"] = f"{count}, with the sum {vectors.sum():.3g}"
        if (found := self.over.reduce(self)) is None:
            raise ValueError(".pca() reads the pipe several times, but it gave its batches only once.")
        (product, by_pattern), self._vectors = found, vectors[:0]  # The solver needs the room.
        return np.asarray(product[:, :count] + self.background.T @ by_pattern[:-1, :count])

    def _prepare(self, rows: HostRows, pattern_of: Array, resources: Resources) -> Any:
        require_one_width(rows.width, len(self._vectors))
        scores = products.in_strips(self._offsets[pattern_of])
        products.multiply(rows, self._vectors, np.zeros(rows.n_rows, np.int64), scores)
        return rows, pattern_of, scores

    def add(self, found: tuple[Array, Array] | None, prepared: Any, resources: Resources) -> Any:
        rows, pattern_of, scores = prepared
        product, by_pattern = found or (
            products.aligned_zeros(*self._vectors.shape),
            np.zeros_like(self._offsets),
        )

        def add_columns(part: slice) -> None:
            places = np.zeros(rows.n_rows + 1, np.int64)
            products.multiply_transposed(rows, scores, part.start, part.stop, places, product)

        resources.split(add_columns, rows.width, len(rows.data) // _FEWEST_VALUES_IN_PART)
        for pattern in np.unique(pattern_of):
            by_pattern[pattern] += scores[pattern_of == pattern].sum(axis=0)
        return product, by_pattern


def _decompose(
    found: _ColumnSums, order: Array, multiply: _Multiply, n: int, random: np.random.Generator
) -> tuple[Array, Array, float]:
    """Return the `n` largest eigenvalues of Z'Z, their vectors, and its trace."""
    background, gram, uncentred = multiply.background, found.gram, found.squares.sum()
    # With the sparse part S, Z'Z is S'S + half @ background + the transpose of that.
    half = found.totals.T + background.T * (found.cells / 2)
    total = uncentred + 2 * np.vdot(half.T, background)
    if gram.size and uncentred <= _MOST_LOSS * total:
        gram = np.hstack([half, background.T]) @ np.vstack([background, half.T])
        products.unpack_gram(found.gram, order, gram)
    elif gram.size:
        gram = multiply(np.eye(len(order)))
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
    """Run LOBPCG, which takes a pass for each step. A short first run tells the size of the eigenvalues."""
    vectors, n_spare = random.standard_normal((width, _n_vectors(n))), _n_vectors(n) - n
    bound, residual, steps = np.finfo(np.float64).tiny, np.inf, _FIRST_STEPS
    while multiply.n_passes < _MOST_PASSES:
        earlier = residual
        # Vectors that have converged still mix a little with the others, so they get half the bound.
        values, vectors, residuals = _lobpcg(multiply, vectors, bound / 2, steps, n_spare)
        residual, bound = residuals[:n].max(), max(_RESIDUAL * values[n - 1], _ROUNDING * values[0])
        if residual <= bound:
            return values[:n], vectors[:, :n]
        # A spare vector may have converged before a wanted one.
        steps, n_spare = _MOST_PASSES - multiply.n_passes, min(n_spare, int((residuals[n:] > bound).sum()))
        if residual > earlier / 2:
            # LOBPCG breaks down if Z's rank is below three times its vectors. These then span all Z's rows.
            reached = multiply(random.standard_normal((width, 3 * vectors.shape[1])))
            basis = np.linalg.qr(np.hstack([vectors, reached]))[0]
            vectors = basis @ _leading(basis.T @ multiply(basis), vectors.shape[1])[1]
    raise RuntimeError(
        f".pca() did not converge in {multiply.n_passes} passes: its residual is {residual / bound:.3g} "
        f"times the largest that it accepts. Pass a lower n, or keep at most {_MOST_FOR_ONE_PASS:,} "
        "features with .select(). A third-party stage must give the same batches in every pass."
    )


def _lobpcg(
    multiply: _Multiply, vectors: Array, bound: float, steps: int, n_spare: int
) -> tuple[Array, Array, Array]:
    """Return values from the largest down, their vectors, and the residuals that a last pass has found."""
    from scipy.linalg import LinAlgWarning
    from scipy.sparse.linalg import lobpcg

    def unless_spare(residuals: Array) -> Array:
        """Keep scipy from waiting for spare vectors: it passes what is unconverged, and stops at zeros."""
        return residuals if residuals.shape[1] > n_spare else 0 * residuals

    with warnings.catch_warnings(action="ignore", category=LinAlgWarning):
        # Its warnings say that it stopped early, which the residuals show too.
        warnings.filterwarnings("ignore", "Exited|Failed at|eigh failed")
        values, vectors, history = lobpcg(
            multiply, vectors, M=unless_spare, tol=bound, maxiter=steps, retResidualNormsHistory=True
        )
    return values, vectors, history[-1]
