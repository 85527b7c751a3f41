"""Whether a pipe's feature names still hold after users' functions and third-party stages.

A function cannot be looked into. So a call that goes by name has the earlier maps watched: each then raises
if it changes the matrix. Pipes with no such call pay nothing.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

from torch.utils.data import IterDataPipe

from cellpipes._datapipes import external
from cellpipes._datapipes.known_batches import schema_of
from cellpipes._datapipes.nodes import StageNode
from cellpipes._datapipes.opaque import Opaque
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import MatrixStage
from cellpipes._stages.user import FeaturesUnknownError, MapStage
from cellpipes._statistics.passes import PipePass

P = TypeVar("P", bound=IterDataPipe[Any])


def _key_before(pipe: object, key: str) -> str:
    stage = pipe._stage.value if isinstance(pipe, StageNode) else None
    return stage.key if isinstance(stage, MatrixStage) and stage.out == key else key


def _lineage(pipe: Any, key: str) -> Iterator[tuple[Any, str]]:
    """Yield each datapipe on the way back to the sources, with the key there of what becomes `key`."""
    yield pipe, key
    for source in external.sources(pipe):
        yield from _lineage(source, _key_before(pipe, key))


def _doubtful_maps(pipe: IterDataPipe[Any], key: str) -> Iterator[tuple[StageNode, MapStage, str]]:
    for node, own in _lineage(pipe, key):
        stage = node._stage.value if isinstance(node, StageNode) else None
        if isinstance(stage, MapStage) and not stage.same_features and own not in dict(stage.watched):
            yield node, stage, own


def names_in_doubt(pipe: IterDataPipe[Any], key: str) -> bool:
    """Return whether the pipe has names for the matrix's features that a map may have made untrue."""
    return key in schema_of(pipe).matrices and any(_doubtful_maps(pipe, key))


def watching(pipe: P, key: str, user: str) -> P:
    """Return the pipe, or a copy whose maps raise if they change the matrix. `user` needs its names."""
    if not names_in_doubt(pipe, key):
        return pipe
    copy = external.copy_graph(pipe)
    for node in external.walk(copy):
        if isinstance(node, StageNode):  # Or the copy would share the original's epoch.
            node._link(node._upstream, node._stage)
    for node, stage, own in _doubtful_maps(copy, key):
        node._stage = Opaque(replace(stage, watched=(*stage.watched, (own, user))))
    return copy


def with_sure_names(pipe: P, key: str, user: str) -> P:
    """Do as `watching`, for a stage that is to be added."""
    # With a copy of one branch of a fork or a demux, the original's batches would pile up unread.
    has_branches = any(hasattr(type(node), "get_next_element_by_instance") for node in external.walk(pipe))
    if has_branches and names_in_doubt(pipe, key):
        raise FeaturesUnknownError(
            f"{user} must know which feature each column of {key!r} is, and in a pipe with branches it "
            "cannot check that a .map() leaves them alone. If the function keeps the features and their "
            f"order, write .map(fn, same_features=True). Otherwise put {user} before the .map()."
        )
    return watching(pipe, key, user)


def check_first_batch(pipe: IterDataPipe[Any], key: str, user: str) -> None:
    """Raise if a map changes the matrix in the first batch. It is for `user`, who reads no other."""
    if names_in_doubt(pipe, key):
        with closing(PipePass(watching(pipe, key, user), key).batches()) as batches:
            next(batches, None)


def last_known(pipe: Any, key: str) -> Iterator[MatrixSchema]:
    """Yield the matrix as each branch of the pipe last knew it."""
    if (matrix := schema_of(pipe).matrices.get(key) if isinstance(pipe, IterDataPipe) else None) is not None:
        yield matrix
        return
    for source in external.sources(pipe):
        yield from last_known(source, _key_before(pipe, key))
