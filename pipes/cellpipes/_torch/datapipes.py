"""Walk, copy, shard and seed graphs of third-party datapipes, with nothing pickled."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from cellpipes._plan.seeds import derive_seed

Pipe: TypeAlias = "IterDataPipe[Any] | MapDataPipe[Any]"
P = TypeVar("P")

_PIPES = (IterDataPipe, MapDataPipe)
_CONTAINERS = (list, tuple, deque)


def _is_pipe(value: object) -> bool:
    # isinstance is slow on these abstract classes, and a datapipe may hold a list of millions.
    return IterDataPipe in type(value).__mro__ or MapDataPipe in type(value).__mro__


def _holds_pipes(items: Iterable[object]) -> bool:
    return any(issubclass(kind, _PIPES) for kind in set(map(type, items)))


def replace_sources(pipe: Pipe, replace: Callable[[Any], Any]) -> None:
    """Put `replace(source)` in the place of each datapipe that `pipe` reads from."""
    for name, held in list(vars(pipe).items()):
        if _is_pipe(held):
            vars(pipe)[name] = replace(held)
        elif type(held) in _CONTAINERS and _holds_pipes(held):
            vars(pipe)[name] = type(held)(replace(item) if _is_pipe(item) else item for item in held)
        elif type(held) is dict and (_holds_pipes(held) or _holds_pipes(held.values())):
            pairs = ([replace(part) if _is_pipe(part) else part for part in pair] for pair in held.items())
            vars(pipe)[name] = dict(pairs)


def sources(pipe: Pipe) -> list[Pipe]:
    """Return the datapipes that `pipe` reads from, and leave it as it is."""
    found = []
    for held in list(vars(pipe).values()):
        if _is_pipe(held):
            found.append(held)
        elif type(held) in _CONTAINERS or type(held) is dict:
            for items in (held, held.values()) if type(held) is dict else (held,):
                found += filter(_is_pipe, items) if _holds_pipes(items) else ()
    return found


def walk(pipe: Pipe, seen: set[int] | None = None) -> Iterator[Pipe]:
    """Yield `pipe` and everything upstream of it, once each and in a fixed order."""
    seen = set() if seen is None else seen
    if id(pipe) not in seen:
        seen.add(id(pipe))
        yield pipe
        for source in sources(pipe):
            yield from walk(source, seen)


def copy_graph(pipe: P, copies: dict[int, Any] | None = None) -> P:
    """Copy the datapipes with their buffers and generators. The data that they hold is shared."""
    known = {} if copies is None else copies
    if id(pipe) not in known:
        twin: Any = object.__new__(type(pipe))
        known[id(pipe)] = twin
        for name, held in vars(pipe).items():
            is_state = type(held) in (list, dict, set, deque, random.Random)
            vars(twin)[name] = copy.copy(held) if is_state else held
            if type(held) is list and held and type(held[0]) is deque:  # The buffers of `demux`.
                vars(twin)[name] = [copy.copy(buffer) for buffer in held]
        replace_sources(twin, lambda source: copy_graph(source, known))
    return cast(P, known[id(pipe)])


def _has_method(pipe: Pipe, name: str) -> bool:
    return callable(getattr(type(pipe), name, None))


def is_sharder(pipe: Pipe) -> bool:
    return _has_method(pipe, "apply_sharding")


def is_random(pipe: Pipe) -> bool:
    return _has_method(pipe, "set_seed")


def is_replicable(pipe: Pipe) -> bool:
    return not _has_method(pipe, "is_replicable") or bool(pipe.is_replicable())


def is_sharded(pipe: Pipe) -> bool:
    """Return whether every item that reaches `pipe` has passed a filter that shards among workers."""
    if is_sharder(pipe) and vars(pipe).get("sharding_group_filter") != SHARDING_PRIORITIES.DISTRIBUTED:
        return True
    upstream = sources(pipe)
    return bool(upstream) and all(map(is_sharded, upstream))


def shard(pipe: Pipe, rank: int, world_size: int, worker: int = 0, workers: int = 1) -> None:
    """Shard so that taking the workers' items in turn gives a rank the same order for any number of them."""
    for node in filter(is_sharder, walk(pipe)):
        group = vars(node).get("sharding_group_filter")
        if group == SHARDING_PRIORITIES.DISTRIBUTED:
            node.apply_sharding(world_size, rank, group)
        elif group == SHARDING_PRIORITIES.MULTIPROCESSING:
            node.apply_sharding(workers, worker, group)
        elif len(inspect.signature(node.apply_sharding).parameters) < 3:
            node.apply_sharding(world_size * workers, worker * world_size + rank)
        else:
            node.apply_sharding(world_size * workers, worker * world_size + rank, SHARDING_PRIORITIES.DEFAULT)


def seed(pipe: Pipe, key: tuple[int, ...], rank: int, worker: int = 0) -> None:
    """Seed the random stages: alike everywhere, except after a sharding filter."""
    for number, node in enumerate(filter(is_random, walk(pipe))):
        own = (rank, worker) if any(is_sharder(other) for other in walk(node) if other is not node) else ()
        node.set_seed(derive_seed("datapipe", *key, number, *own) >> 1)
