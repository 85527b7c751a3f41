"""What is still known of the batches after third-party stages."""

from dataclasses import replace
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._stages.schema import MatrixSchema, Schema
from cellpipes._torch import external

# Classes of torch and torchdata, without their suffix "IterDataPipe", that yield their sources' batches.
_PASS_ON = frozenset(
    {"Concater", "Cycler", "FullSync", "Header", "InMemoryCacheHolder", "LengthSetter", "Multiplexer"}
    | {"MultiplexerLongest", "Prefetcher", "Repeater", "SampleMultiplexerDataPipe", "Shuffler"}
    | {"_RandomSplitter", "SplitterIterator"}
)
# So do these, but first show them to a user's function or to another branch, which may change them.
_SHOW = frozenset({"Filter", "_ChildDataPipe", "_Demultiplexer", "_Forker", "_RoundRobinDemultiplexer"})


class DescribedNode(IterDataPipe[Any]):
    """One of our datapipes."""

    def _schema(self) -> Schema:
        raise NotImplementedError


def schema_of(pipe: object) -> Schema:
    """Return what is known of any datapipe's batches, which may be nothing."""
    if isinstance(pipe, DescribedNode):
        return pipe._schema()
    if not isinstance(pipe, IterDataPipe):
        raise TypeError(
            f"Expected an IterDataPipe, not {type(pipe).__name__}. Call .batch(size) on cells, and wrap any "
            "other iterable in torch.utils.data.datapipes.iter.IterableWrapper."
        )
    name = type(pipe).__name__.removesuffix("IterDataPipe")
    if name not in _PASS_ON | _SHOW or type(pipe).__module__.partition(".")[0] not in ("torch", "torchdata"):
        return Schema()
    first, *others = [schema_of(source) for source in external.sources(pipe)] or [Schema()]
    if not all(_describe_the_same(first, other) for other in others):
        return Schema()
    is_complete = name in _PASS_ON and all(schema.is_complete for schema in (first, *others))
    for key, matrix in first.matrices.items():
        if any(other.matrices[key].origin != matrix.origin for other in others):
            # The cells come from several sources, so their index no longer tells their dataset.
            origin = matrix.origin._replace(all_present=False, rows=None)
            first = first.with_matrix(key, replace(matrix, origin=origin))
    return replace(first, is_complete=is_complete)


def _describe_the_same(one: Schema, other: Schema) -> bool:
    return (
        (set(one.other_keys), one.has_index) == (set(other.other_keys), other.has_index)
        and one.matrices.keys() == other.matrices.keys()
        and all(_is_same_matrix(matrix, other.matrices[key]) for key, matrix in one.matrices.items())
    )


def _is_same_matrix(one: MatrixSchema, other: MatrixSchema) -> bool:
    return (
        (one.width, one.is_sparse, one.dtype) == (other.width, other.is_sparse, other.dtype)
        and one.var().index.equals(other.var().index)
        and one.measured() == other.measured()
    )
