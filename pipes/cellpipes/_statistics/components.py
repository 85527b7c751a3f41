"""Principal components, and the stage that gives cells their scores."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._catalog.features import FeatureMask
from cellpipes._engine.stage import BatchInfo, Stage
from cellpipes._errors import listing
from cellpipes._imports import pd
from cellpipes._rowpass.operations import PerFeature, Select, Standardize, require_width
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import (
    DescribedStage,
    JoinableStage,
    MatrixSchema,
    Schema,
    matrix_at,
    schemas_along,
)
from cellpipes._stages.transforms import (
    DensifyStage,
    OneMatrixStage,
    SelectStage,
    has_names,
    unknown_names,
)
from cellpipes._statistics import products
from cellpipes._statistics.passes import host_rows
from cellpipes._statistics.stages import ByPattern, ScaleStage, rounded_digest
from cellpipes._statistics.sums import HostRows
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.feature_order import with_order_checked
from cellpipes._torch.nodes import StageNode, flatten, schema_of
from cellpipes._types import Array
from cellpipes._values import csr
from cellpipes._values.containers import with_items
from cellpipes._values.csr import CSR


@dataclass(frozen=True, eq=False, repr=False)
class Components:
    """Principal components, as `Batches.pca` finds them and `Batches.project` takes them.

    A cell's scores are `(x - mean) @ loadings`.

    Parameters
    ----------
    loadings : pandas.DataFrame
        Features by components. Each column has length 1, and its largest entry by size is positive.
    mean : pandas.Series
        What is subtracted from each feature: its mean, or 0 with `center=False`.
    variance : pandas.Series
        For each component, the sum of its squared scores, divided by the number of cells less one.
    variance_ratio : pandas.Series
        Each component's share of that figure's sum over all possible components.

    Examples
    --------
    >>> import anndata, numpy as np, cellpipes
    >>> pipe = cellpipes.open(anndata.AnnData(np.float32([[0, 0], [3, 4], [6, 8]]))).batch()
    >>> pipe.pca("X", 1).loadings["PC1"].round(6).tolist()
    [0.6, 0.8]
    """

    loadings: pd.DataFrame
    mean: pd.Series
    variance: pd.Series
    variance_ratio: pd.Series

    def __repr__(self) -> str:
        n_features, n = self.loadings.shape
        share = self.variance_ratio.reindex(self.loadings.columns).sum()
        return f"Components({n} of {n_features:,} features, with {share:.1%} of the variance)"


class DeferredScale(NamedTuple):
    """A `scale` that is left to its consumer, which takes it as sparse changes to what zeros become."""

    means: PerFeature
    factors: PerFeature
    limit: float
    of_zeros: PerFeature

    @classmethod
    def of(cls, operation: Standardize, sources: Array) -> DeferredScale:
        """Keep the columns `sources`, where -1 is a column of zeros."""
        is_known = operation.measured.values[:, sources].any(axis=0) & (sources >= 0)
        means, factors = operation.means.values[sources], operation.factors.values[sources] * is_known
        of_zeros = np.clip(-means * factors, -operation.limit, operation.limit)
        return cls(PerFeature(means), PerFeature(factors), operation.limit, PerFeature(of_zeros))

    def changes(self, columns: Any, values: Any, load: Callable[[PerFeature], Any]) -> Any:
        """Return the scaled values, less what a zero becomes. They are all arrays or all tensors."""
        scaled = (values - load(self.means)[columns]) * load(self.factors)[columns]
        return scaled.clip(-self.limit, self.limit) - load(self.of_zeros)[columns]

    def of_rows(self, rows: HostRows) -> HostRows:
        values = rows.data.reshape(-1, rows.width) if rows.is_dense else rows.data
        changes = self.changes(rows.indices, values, lambda table: table.values)
        return rows._replace(data=changes.reshape(-1))


def defer_scale(
    pipe: IterDataPipe[Any], key: str, *, is_only_use: bool
) -> tuple[IterDataPipe[Any], DeferredScale | None]:
    """If `key` was last scaled and perhaps narrowed, return a pipe that leaves it unscaled and sparse.

    With `is_only_use`, nothing else in the batches is wanted.
    """
    root, stages = flatten(pipe)
    schemas, selects = schemas_along(schema_of(root), stages), list[Array]()
    for at in reversed(range(len(stages) if schemas[-1].is_complete else 0)):
        stage, before = stages[at], schemas[at].matrices
        if isinstance(stage, SelectStage | ScaleStage) and stage.out == key:
            if stage.key != key and not is_only_use:
                break
            key = stage.key
            if isinstance(stage, SelectStage):
                selects.append(stage.sources)
                continue
            [operation], sources = stage.operations, np.arange(before[key].width)
            assert isinstance(operation, Standardize)
            twin = copy.copy(stage)
            twin.operations = () if stage.out == key else (Select(sources, len(sources), repr(stage)),)
            twin.is_deferred = True
            for chosen in reversed(selects):
                sources = np.where(chosen >= 0, sources[chosen], -1)
            rewritten = functools.reduce(StageNode, (*stages[:at], twin, *stages[at + 1 :]), root)
            return rewritten, DeferredScale.of(operation, sources)
        if not _passes_on(stage, key, before.get(key)):
            break
    return pipe, None


def _passes_on(stage: Stage, key: str, matrix: MatrixSchema | None) -> bool:
    """Return whether the stage neither uses the values of `key` nor changes them."""
    if isinstance(stage, OneMatrixStage):
        return key not in (stage.key, stage.out)
    if isinstance(stage, JoinableStage):
        return key != stage.key
    if isinstance(stage, DensifyStage):
        return key not in stage.keys or (matrix is not None and str(stage.dtype) == f"torch.{matrix.dtype}")
    return isinstance(stage, DescribedStage) and stage.is_cellwise


def project(pipe: IterDataPipe[Any], key: str, components: Components, out: str | None) -> IterDataPipe[Any]:
    """Return the pipe with a `select` of the components' features, if it needs one, and their scores."""
    schema, components = schema_of(pipe), _checked(components)
    schema.require_matrix(key, ProjectStage.name)
    if out not in (None, key):
        schema.require_free(out, ProjectStage.name)
    matrix, names = schema.matrices.get(key), components.loadings.index
    if has_names(components.loadings):
        if matrix is None:
            raise unknown_names(key, "components", "components whose tables have reset_index(drop=True)")
        # pandas reads Entrez ids from a CSV file as numbers.
        if not (names := names.astype(str)).equals(own := matrix.var().index.astype(str)):
            _require_features(key, names, own)
            pipe = StageNode(pipe, SelectStage(schema, key, out, names, "error"))
            key = key if out is None else out
    if has_names(components.loadings) or (matrix is not None and matrix.has_gaps()):
        pipe = with_order_checked(pipe, key, ProjectStage.name)
    scale = None
    if out in (None, key):
        pipe, scale = defer_scale(pipe, key, is_only_use=False)
    return StageNode(pipe, ProjectStage(schema_of(pipe), key, out, components, scale))


def _checked(components: object) -> Components:
    if not isinstance(components, Components):
        raise TypeError(
            f"components must be what pipe.pca(key) returns, not a {type(components).__name__}. "
            "Make your own with cellpipes.Components."
        )
    loadings, mean = components.loadings, components.mean
    if not (isinstance(loadings, pd.DataFrame) and isinstance(mean, pd.Series)):
        raise TypeError("The components' loadings must be a DataFrame, and their mean a Series.")
    if not mean.index.equals(loadings.index):
        raise ValueError("The components' loadings and mean must have the same features, in one order.")
    if loadings.empty or not all(np.isfinite(each.to_numpy(np.float64)).all() for each in (loadings, mean)):
        raise ValueError("The components' loadings and mean must be finite, and not empty.")
    return components


def _require_features(key: str, wanted: pd.Index, known: pd.Index) -> None:
    if (absent := wanted[~wanted.isin(known)]).empty:
        return
    advice = (
        f"To take those at their mean, first write .select({key!r}, components.loadings.index, "
        "missing='zero')."
        if len(absent) < len(wanted)
        else f"Its own are named like {known[:3].tolist()}; open(var_names=...) picks other names."
    )
    raise KeyError(
        f"{key!r} lacks {len(absent)} of the components' {len(wanted)} features "
        f"({len(absent) / len(wanted):.1%}), such as {listing(absent, 3)}. {advice}"
    )


class ProjectStage(OneMatrixStage):
    """Takes `(x - mean) @ loadings` over the features that each cell measured, by position."""

    name = "project"
    keeps_features = False
    is_cellwise = True

    def __init__(
        self, schema: Schema, key: str, out: str | None, components: Components, scale: DeferredScale | None
    ) -> None:
        super().__init__(schema, key, out)
        # Copies, since the user may change the tables.
        self._names = components.loadings.columns.astype(str)
        weights, mean = (
            np.array(each, np.float64, order="C") for each in (components.loadings, components.mean)
        )
        self._scale, self._is_trusted, self._n = scale, schema.is_complete, weights.shape[1]
        self.printed, self.checkpointed = [f"{self._n} components"], [rounded_digest(weights.ravel(), mean)]
        matrix, patterns = schema.matrices.get(key), np.ones((1, len(mean)), bool)
        if matrix is not None:
            patterns = matrix.measured().patterns
            if matrix.width != len(mean) and (schema.is_complete or matrix.has_gaps()):
                raise ValueError(f"The components have {len(mean)} features, but {key!r} has {matrix.width}.")
            if matrix.width != len(mean):  # A map has changed them.
                patterns = patterns.any(axis=1, keepdims=True).repeat(len(mean), axis=1)
        # The first row is for cells that lack the matrix.
        measured = np.vstack([np.zeros(len(mean), bool), patterns])
        self._row_of = ByPattern(schema, self, np.arange(1, len(measured)), zero_if_absent=True)
        self._measured, self._mean = PerFeature(measured), PerFeature(mean)
        # The kernel takes whole strips, which in float32 have twice the entries.
        self._weights = PerFeature(np.pad(weights, [(0, 0), (0, -self._n % (2 * products.STRIP))]))
        self.arguments = {"loadings": self._weights.values[:, : self._n], "mean": mean, "names": self._names}
        # The scores of a row of zeros, for each pattern. BLAS would make their last bits depend on threads.
        of_zeros = -mean if scale is None else scale.of_zeros.values - mean
        self._offsets = PerFeature(np.einsum("pf,fc->pc", measured * of_zeros, self._weights.values))

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        scores = replace(
            matrix,
            width=self._n,
            var=functools.partial(pd.DataFrame, index=self._names),
            measured=functools.partial(_measured_scores, matrix.measured, self._n),
        )
        return scores.as_dense("float64" if matrix.dtype == "float64" else "float32")

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix = matrix_at(batch, self.key, self.name)
        require_width(matrix.shape[1], len(self._mean.values), repr(self))
        dtype = torch.float64 if matrix.dtype == torch.float64 else torch.float32
        patterns = self._row_of(batch, len(matrix), matrix.device).long()
        if csr.runs_on_host(csr.entries(matrix)[1] if isinstance(matrix, CSR) else matrix):
            rows = host_rows(matrix, self.key, resources, is_trusted=self._is_trusted)
            scores = torch.from_numpy(self._on_host(rows, patterns.numpy(), dtype))
        else:
            with _without_autocast(matrix.device.type):
                scores = self._with_torch(matrix, patterns, dtype)[:, : self._n].contiguous()
        return with_items(batch, {self.out: scores})

    def _on_host(self, rows: HostRows, patterns: Array, dtype: torch.dtype) -> Array:
        def load(table: PerFeature) -> Array:
            return table.on(torch.device("cpu"), dtype).numpy()

        weights, measured, scale = load(self._weights), self._measured.values, self._scale
        rows, scores = rows if scale is None else scale.of_rows(rows), load(self._offsets)[patterns]
        rows = rows._replace(data=rows.data.astype(weights.dtype, copy=False))
        if rows.is_dense and scale is None:  # Subtracting first loses nothing to a large mean.
            values, scores[:] = rows.data.reshape(-1, rows.width) - load(self._mean), 0
            if not measured[np.unique(patterns)].all():
                values[~measured[patterns]] = 0
            rows = rows._replace(data=values.reshape(-1))
        elif not self._is_trusted:  # Users' code may have filled in what was not measured.
            is_measured = measured[patterns.repeat(np.diff(rows.indptr)), rows.indices]
            rows = rows._replace(data=np.where(is_measured, rows.data, 0))
        products.multiply(rows, weights, np.zeros(rows.n_rows, np.int64), scores)
        return np.ascontiguousarray(scores[:, : self._n])

    def _with_torch(
        self, matrix: CSR | torch.Tensor, patterns: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """No operation here makes the host wait for the device."""

        def load(table: PerFeature) -> torch.Tensor:
            return table.on(matrix.device, dtype)

        weights, measured, scale = load(self._weights), self._measured.on(matrix.device), self._scale
        columns, values = csr.entries(matrix) if isinstance(matrix, CSR) else (slice(None), matrix)
        values = values.to(dtype) if scale is None else scale.changes(columns, values.to(dtype), load)
        if not isinstance(matrix, CSR):
            if scale is None:
                return (values - load(self._mean)).where(measured[patterns], 0) @ weights
            return torch.addmm(load(self._offsets)[patterns], values, weights)
        assert isinstance(columns, torch.Tensor)
        if not self._is_trusted:
            by_value = torch.nn.functional.pad(patterns, (0, 1))[csr.row_numbers(matrix)]
            values = values.where(measured[by_value, columns], 0)
        # With an offset for the end of the last row, any padding makes a bag of its own.
        bags = torch.nn.functional.embedding_bag(
            columns.long(), weights, matrix.indptr.long(), mode="sum", per_sample_weights=values
        )
        return bags[:-1] + load(self._offsets)[patterns]


def _without_autocast(kind: str) -> AbstractContextManager[object]:
    """The training loop may have turned it on, and our stages run on its thread."""
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()


def _measured_scores(measured: Callable[[], FeatureMask], n: int) -> FeatureMask:
    mask = measured()
    return FeatureMask.all_or_none(np.asarray(mask.patterns.any(axis=1))[mask.pattern_of], n)
