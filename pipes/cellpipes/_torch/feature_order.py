"""Refuse a `map` that reorders a matrix's columns, if something after it goes by the features' names.

A function does not tell what it does, so its result is compared with its input. That shows columns which have
moved and kept either their values or their zeros. A function that changes both cannot be told from a model.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._matrix.columns import pairs_in_ranges
from cellpipes._rowpass.transforms import AnyMatrix
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import name_of
from cellpipes._stages.schema import matrix_at
from cellpipes._stages.transforms import OneMatrixStage
from cellpipes._stages.user import MapStage
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import BRANCHING, StageNode, schema_of, stages_of
from cellpipes._types import Array
from cellpipes._values import csr
from cellpipes._values.tensors import as_array

# The first batch is compared whole. Of the others, this many cells are, which costs less than a copy of one.
_SAMPLE = 16
# A function that only adds noise to fewer cells might exchange two columns by chance, deep into a run.
_FEWEST_CELLS = 8
# Unless most columns of the first batch have moved, one must have in each of this many parts of the cells.
_PARTS = 3


def with_order_checked(
    pipe: IterDataPipe[Any], key: object, call: str, like: str | None = None
) -> IterDataPipe[Any]:
    """Return the pipe with a check in each `map` that had a hand in `key`, for a call that needs its names.

    `like` is the matrix that lends `key` its names, if a function has added that key.
    """

    def checked(node: Any, key: str) -> Any:
        if not stages_of(node, MapStage):
            return node
        if datapipes.stock_name(node) in BRANCHING:
            # A copy would be parted from the other branches, so these get the check too.
            datapipes.replace_sources(node, lambda source: checked(source, key))
            return node
        if not isinstance(node, StageNode):
            sources = {id(source): checked(source, key) for source in datapipes.sources(node)}
            return datapipes.copy_graph(node, sources)
        stage = node._stage.value
        if isinstance(stage, OneMatrixStage) and stage.out == key:
            if not stage.keeps_features:
                return node
            key = stage.key
        elif isinstance(stage, MapStage) and key not in stage.checked_keys:
            stage = _CheckedMap(stage, key, like or key, call)
        return StageNode(checked(node._upstream, key), stage)

    if not (isinstance(key, str) and stages_of(pipe, MapStage)):
        return pipe
    matrix = schema_of(pipe).matrices.get(like or key)
    return pipe if matrix is None or matrix.var().index.dtype.kind in "iu" else checked(pipe, key)


class _CheckedMap(MapStage):
    """Compares one matrix before and after a `map`.

    After the first batch, it looks only at new matrices on the host. So a function that passes the matrix on
    takes no longer, and no device is waited for.
    """

    def __init__(self, stage: MapStage, key: str, like: str, call: str) -> None:
        super().__init__(stage.function, stage.takes_generator)
        self.ordinal, self.checked_keys = stage.ordinal, (*stage.checked_keys, key)
        self._stage, self._key, self._like, self._call = stage, key, like, call
        self._is_first = True

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        if not isinstance(batch, Mapping):
            return self._stage(batch, info, resources)
        old, index = batch.get(self._key, batch.get(self._like)), batch.get("index")
        if self._is_first:  # The function may work in place.
            old, index = _copy_of(old), _copy_of(index)
        result = self._stage(batch, info, resources)
        is_new = isinstance(result, Mapping) and result.get(self._key) is not old
        hashes = self._compare({self._key: old, "index": index}, result) if is_new else None
        # Empty cells show nothing, so the next batch then counts as the first.
        self._is_first &= hashes is not None and not hashes.any()
        return result

    def _compare(self, given: Mapping[str, Any], result: Mapping[str, Any]) -> Array | None:
        """Raise if columns have moved. Return the old ones' hashes, if they were compared."""
        try:
            old, new = (matrix_at(each, self._key, self.name) for each in (given, result))
        except (KeyError, TypeError):
            return None  # Whatever needs the matrix reports that.
        devices = {old.device.type, new.device.type}
        is_due = "meta" not in devices if self._is_first else devices == {"cpu"} and len(new) >= _FEWEST_CELLS
        if not is_due or old.shape[1] != new.shape[1]:
            return None
        if (origins := _origins(given["index"], result.get("index"), len(old), len(new))) is None:
            return None

        def hashed(rows: Array) -> Array:
            return np.stack([_hash_columns(old, origins[rows]), _hash_columns(new, rows)], axis=1)

        rows = np.arange(len(new))
        hashes = hashed(rows if self._is_first else rows[:_SAMPLE])
        for kind, (before, after) in enumerate(hashes):
            if not _moved(before, after).any():
                continue
            # Noise may exchange two columns in a few cells, and often leaves one cell with as many zeros.
            before, after = hashed(rows)[kind]
            moved = _moved(before, after)
            is_varied = len(rows) > 1 or len(np.unique(before)) > 2
            if not (self._is_first and is_varied and 2 * moved.sum() > np.count_nonzero(before)):
                for part in range(_PARTS * bool(moved.any())):
                    moved &= np.not_equal(*hashed(rows[part::_PARTS])[kind])
            if moved.any():
                raise ValueError(
                    f"The map function {name_of(self.function)} has reordered the columns of {self._key!r}, "
                    f"such as column {moved.argmax()}. .{self._call}() goes by the features' names, and "
                    f"would take one for another. Reorder them with .select({self._like!r}, names), which "
                    "keeps their names, or put the .map() after all that goes by name."
                )
        return hashes[:, 0]


def _moved(before: Array, after: Array) -> Array:
    """Return which columns have another hash, if the hashes have only changed places, and otherwise none."""
    differs: Array = before != after
    return differs & np.array_equal(np.sort(before[differs]), np.sort(after[differs]))


def _copy_of(value: Any) -> Any:
    if isinstance(value, csr.CSR):
        return csr.convert_parts(value, _copy_of)
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _origins(old_index: Any, new_index: Any, n_old: int, n_new: int) -> Array | None:
    """Return the row that each cell had before the function, which may have dropped or reordered cells."""
    shapes = [getattr(each, "shape", None) for each in (old_index, new_index)]
    if old_index is new_index or shapes != [(n_old,), (n_new,)]:
        return np.arange(n_new) if n_old == n_new else None
    old, new = as_array(old_index), as_array(new_index)
    if old.dtype.kind not in "iu" or new.dtype.kind not in "iu":  # Such as barcodes.
        return np.arange(n_new) if n_old == n_new else None
    if np.array_equal(old, new):  # Copies of one cell then keep their own rows.
        return np.arange(n_new)
    order = old.argsort()
    return np.asarray(order[old.searchsorted(new, sorter=order).clip(max=n_old - 1)])


def _hash_columns(matrix: AnyMatrix, rows: Array) -> Array:
    """Return for each column a hash of its values in these rows, and one of where they are not zero."""
    weights = _weights(len(rows))
    if not isinstance(matrix, csr.CSR):
        values = as_array(matrix[torch.from_numpy(rows)].real.float())
        return np.array([np.einsum("r,rc->c", weights, each) for each in _as_integers(values)])
    spans, hashes = csr.host_spans(matrix.to("cpu")), np.zeros((2, matrix.shape[1]), np.uint64)
    own_rows, places = pairs_in_ranges(spans.starts[rows], spans.ends[rows])
    columns = spans.indices[places].clip(0, matrix.shape[1] - 1)  # The next stage reports bad ones.
    for sums, each in zip(hashes, _as_integers(spans.data[places]), strict=True):
        np.add.at(sums, columns, weights[own_rows] * each)
    return hashes


def _as_integers(values: Array) -> tuple[Array, Array]:
    """Return the values' bits, and which are not zero. Sums of integers are the same in any layout."""
    with np.errstate(all="ignore"):
        floats = values.real.astype(np.float32) + np.float32(0)  # That turns -0 into 0.
    return floats.view(np.uint32), floats != 0


@functools.lru_cache(maxsize=_SAMPLE)
def _weights(n_rows: int) -> Array:
    return np.random.default_rng(0).integers(1 << 63, size=n_rows, dtype=np.uint64)
