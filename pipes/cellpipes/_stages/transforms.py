"""The bases of the stages that rewrite a matrix, and three that fuse: elementwise, `select`, `densify`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._catalog.features import FeatureMask
from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import check_choice, warn
from cellpipes._imports import pd, scipy
from cellpipes._matrix.views import is_identity
from cellpipes._plan.seeds import digest
from cellpipes._rowpass.instructions import KINDS, LOG1P
from cellpipes._rowpass.numba_pass import densify_spans
from cellpipes._rowpass.operations import Elementwise, Operation, Select
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import DescribedStage, MatrixSchema, Schema, value_at
from cellpipes._types import Array
from cellpipes._values import csr
from cellpipes._values.containers import convert_contents, with_items
from cellpipes._values.tensors import as_array, cast_dense, is_mask, mask_array, tensor_if_array


class OneMatrixStage(DescribedStage):
    """Reads the matrix `key` and writes the matrix `out`, which is `key` unless it is given."""

    # The other arguments, as `print` shows them and as a checkpoint must match them.
    printed: Sequence[str] = ()
    checkpointed: Sequence[object] = ()
    # The same, as a recipe stores them. None if the stage cannot be saved.
    arguments: Mapping[str, object] | None = None
    # For the warning about values that are logged twice.
    takes_log = False
    keeps_log = False
    # False if the columns of its result are not features of its input.
    keeps_features = True

    def __init__(self, schema: Schema, key: str, out: str | None) -> None:
        schema.require_matrix(key, self.name)
        if out is not None and out != key:
            schema.require_free(out, self.name)
        self.key, self.out = key, key if out is None else out

    def __repr__(self) -> str:
        out = [f"out={self.out!r}"] * (self.out != self.key)
        return f"{self.name}({', '.join([repr(self.key), *self.printed, *out])})"

    def identity(self) -> str:
        return ":".join(map(str, (self.name, self.key, self.out, *self.checkpointed)))

    def saved(self) -> dict[str, Any] | None:
        return None if self.arguments is None else {"key": self.key, "out": self.out, **self.arguments}

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return matrix if "float" in matrix.dtype else replace(matrix, dtype="float32")

    def schema_after(self, schema: Schema) -> Schema:
        if self.key not in schema.matrices:
            return schema
        return schema.with_matrix(self.out, self.matrix_after(schema.matrices[self.key]))


class MatrixStage(OneMatrixStage):
    """Only lists its operations. `compile_pipe` fuses runs of these into stages that run."""

    operations: tuple[Operation, ...]

    is_cellwise = True
    # A cache runs a twin: a copy with other operations. It holds what those refer to only weakly.
    held: tuple[object, ...] = ()


class ElementwiseStage(MatrixStage):
    """The stage for any elementwise instruction of the row pass."""

    def __init__(self, schema: Schema, key: str, out: str | None, code: int) -> None:
        self.name, self._makes_floats = KINDS[code].word, KINDS[code].makes_floats
        super().__init__(schema, key, out)
        self.operations, self.takes_log = (Elementwise(code, self.name),), code == LOG1P
        self.arguments = {}

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return super().matrix_after(matrix) if self._makes_floats else matrix


class SelectStage(MatrixStage):
    name = "select"
    keeps_log = True

    def __init__(self, schema: Schema, key: str, out: str | None, features: object, missing: str) -> None:
        super().__init__(schema, key, out)
        self.sources, self._features, width = find_features(key, schema.matrices.get(key), features, missing)
        self.named_key = key if self._features is not None or has_names(features) else None
        self.printed, self.checkpointed = [f"{len(self.sources)} features"], [digest(self.sources)]
        self.arguments = {"columns": self.sources, "names": self._features}
        self.operations = (Select(self.sources, width, repr(self)),)

    def narrowed(self, sources: Array, kept: Array, width: int) -> SelectStage:
        """Return a twin that makes only the columns `kept`, from `sources` among `width` columns."""
        twin = copy.copy(self)
        twin.sources, twin._features = sources, None if self._features is None else self._features[kept]
        changes_nothing = self.out == self.key and is_identity(sources, width)
        twin.operations = () if changes_nothing else (Select(sources, width, repr(self)),)
        return twin

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        sources = self.sources
        return replace(
            matrix,
            width=len(sources),
            row_bytes=matrix.row_bytes * len(sources) / max(matrix.width, 1),
            var=functools.partial(selected_var, matrix.var, sources, self._features),
            measured=functools.partial(_selected_measured, matrix.measured, sources),
        )


@dataclass(frozen=True, eq=False, repr=False)
class DensifyStage(DescribedStage, PinningStage):
    # These keys are also cast if they are dense already.
    keys: tuple[str, ...]
    dtype: torch.dtype
    # No key was named, so every sparse value is meant, however deep it lies.
    everything: bool

    name = "densify"
    grows_batch = True
    is_cellwise = True

    @classmethod
    def of(cls, schema: Schema, keys: tuple[str, ...], dtype: torch.dtype) -> DensifyStage:
        if not isinstance(dtype, torch.dtype) or dtype.itemsize > 8:
            raise TypeError(f"dtype must be a torch type such as torch.float32, not {dtype!r}.")
        for key in keys:
            if not isinstance(key, str | int):
                raise TypeError(f'{key!r} is not a key. Write .densify("a", "b", dtype=...).')
            schema.require_matrix(key, cls.name)
        return cls(keys or tuple(schema.matrices), dtype, everything=not keys)

    def __repr__(self) -> str:
        named = "" if self.everything else "".join(f"{key!r}, " for key in self.keys)
        return f"densify({named}dtype={self.dtype})"

    def saved(self) -> dict[str, Any]:
        return {"keys": self.keys, "dtype": self.dtype}

    def schema_after(self, schema: Schema) -> Schema:
        dtype = str(self.dtype).removeprefix("torch.")
        dense = {key: matrix.as_dense(dtype) for key, matrix in schema.matrices.items() if key in self.keys}
        return replace(schema, matrices={**schema.matrices, **dense})

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        resources = self.with_pinning(resources)

        def densify_sparse(value: Any) -> Any:
            if isinstance(value, csr.CSR):
                return csr.densify(value, self.dtype, resources)
            if isinstance(value, torch.Tensor):
                return value if value.layout == torch.strided else densify_any(value.to_dense())
            if not scipy.sparse.issparse(value):
                return convert_contents(value, densify_sparse)
            if value.ndim != 2:
                return densify_any(value.toarray())
            spans = csr.scipy_spans(value)
            return densify_spans(spans, value.shape[1], "A scipy matrix", self.dtype, resources)

        def densify_any(value: Any) -> Any:
            value = tensor_if_array(value)
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                return cast_dense(value, "A matrix in the batch", self.dtype, resources)
            return densify_sparse(value)

        if not self.everything:
            return with_items(batch, {key: densify_any(value_at(batch, key, self.name)) for key in self.keys})
        if self.keys and isinstance(batch, Mapping):
            batch = with_items(batch, {key: densify_any(batch[key]) for key in self.keys if key in batch})
        return densify_sparse(batch)


def selected_var(var: Callable[[], pd.DataFrame], sources: Array, names: pd.Index | None) -> pd.DataFrame:
    table = var()
    index = table.index[sources] if names is None else names.rename(table.index.name)
    return table.reset_index(drop=True).reindex(sources).set_axis(index)


def _selected_measured(measured: Callable[[], FeatureMask], sources: Array) -> FeatureMask:
    return measured().select(sources)


class Columns(NamedTuple):
    """Features that have been found and checked already: their column numbers or -1, and their names."""

    sources: Array
    names: pd.Index | None


def find_features(
    key: str, matrix: MatrixSchema | None, features: object, missing: str
) -> tuple[Array, pd.Index | None, int | None]:
    """Return the features' column numbers (-1 if absent), their names if named, and the width expected."""
    check_choice("missing", missing, "error", "zero")
    width = None if matrix is None else matrix.width
    if isinstance(features, Columns):
        return *features, width
    if is_mask(features):
        mask = mask_array(features, "features")
        if matrix is None and has_names(features):
            raise unknown_names(key, "The mask", "mask.to_numpy()")
        if matrix is not None and has_names(features) and not features.index.equals(matrix.var().index):
            features = features.index[mask]  # A mask from another table.
        else:
            features = mask
    wanted = flat_list(features, "features")
    if wanted.dtype == object and is_mask(boxed := pd.Series(wanted)):
        wanted = mask_array(boxed, "features")
    if wanted.dtype == bool:
        if width not in (None, len(wanted)):
            raise ValueError(f"The mask has {len(wanted)} entries, but {key!r} has {width} features.")
        wanted, width = np.flatnonzero(wanted), len(wanted)
    if not len(wanted):
        raise ValueError(f"No feature of {key!r} was selected.")
    names = pd.Index(wanted)
    if names.has_duplicates:
        raise ValueError(f"The feature {names[names.duplicated()].tolist()[0]!r} is selected more than once.")
    if wanted.dtype.kind in "iu":
        if wanted.min() < 0 or (width is not None and wanted.max() >= width):
            raise IndexError(
                f"Features {wanted.min()} to {wanted.max()} are out of range for {key!r} ({width})."
            )
        return wanted.astype(np.int64), None, width
    if matrix is None:
        raise ValueError(
            f"The features of {key!r} have no known names. Select them by position or with a mask."
        )
    known = matrix.var().index
    sources = look_up(known, names, repr(key))
    _report_absent(key, names[sources < 0], len(names), known, missing)
    return sources, names, width


def _report_absent(key: str, absent: pd.Index, asked: int, known: pd.Index, missing: str) -> None:
    if absent.empty:
        return
    share = len(absent) / asked
    lack = f"{key!r} lacks {len(absent)} of the {asked} features ({share:.1%}), such as {absent[0]!r}"
    if len(absent) == asked:
        raise KeyError(
            f"{lack}. Its own are named like {known[:3].tolist()}; open(var_names=...) picks other names."
        )
    if missing == "error":
        raise KeyError(f'{lack}. Pass missing="zero" to fill them with zeros.')
    warn(f"{lack}. They are filled with zeros.")


def has_names(values: object) -> bool:
    """Return whether `values` has an entry for each feature by name, and not by position."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return not values.index.equals(pd.RangeIndex(len(values)))
    return isinstance(values, Mapping)


def unknown_names(key: str, argument: str, by_position: str) -> ValueError:
    return ValueError(
        f"{argument} goes by name, but the features of {key!r} have no known names here: a .map() or a "
        "third-party stage made it, or pipes that differ were combined. Add this stage earlier, to each "
        f"pipe. Or, if you know that the order is right, pass {by_position}."
    )


def flat_list(values: object, what: str) -> Array:
    if isinstance(values, range) and values[50_000_000:]:  # A genome has 6 million tiles of 500 bases.
        raise ValueError(f"{what} is {values}, and a range may list at most 50,000,000 features.")
    array = as_array(values)
    if array.ndim != 1:
        raise TypeError(
            f"{what} must be a flat, ordered list, not a {type(values).__name__} of shape {array.shape}."
        )
    return array


def look_up(known: pd.Index, names: pd.Index, owner: str) -> Array:
    """Return each name's place in `known`, or -1. A repeated name is an error only if it is asked for."""
    repeats = known.duplicated(keep=False)
    if (ambiguous := names[names.isin(known[repeats])]).size:
        raise ValueError(
            f"{owner} has the feature name {ambiguous[0]!r} more than once. Use positions, or open the data "
            "with var_names= set to a column of unique ids."
        )
    places = np.append(np.flatnonzero(~repeats), -1)
    return np.asarray(places[known[~repeats].get_indexer(names)])
