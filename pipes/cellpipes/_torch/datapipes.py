"""Walk, copy, shard and seed graphs of datapipes, with nothing pickled.

This is the only module that imports torch's datapipes, which torch has proposed to deprecate. The rest of the
package takes them from here.
"""

import copy
import inspect
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import torch.utils.data.datapipes.iter as torch_datapipes
from torch.utils.data import DFIterDataPipe as DFIterDataPipe
from torch.utils.data import IterDataPipe as IterDataPipe
from torch.utils.data import MapDataPipe
from torch.utils.data.datapipes.iter import ShardingFilter as ShardingFilter
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES as SHARDING_PRIORITIES

from cellpipes._plan.seeds import derive_seed

Pipe: TypeAlias = "IterDataPipe[Any] | MapDataPipe[Any]"
P = TypeVar("P")

_PIPES = frozenset({IterDataPipe, MapDataPipe})

if not hasattr(torch_datapipes, "RoutedDecoder"):
    # torchdata imports this name, which newer torch has dropped, and never uses it.
    vars(torch_datapipes)["RoutedDecoder"] = type("RoutedDecoder", (IterDataPipe,), {})


def _is_pipe(value: object) -> bool:
    return not _PIPES.isdisjoint(type(value).__mro__)  # isinstance is slow on these abstract classes.


def _items(held: Any) -> list[Any]:
    """Return the items of an attribute that is a container with a datapipe in it, and otherwise none."""
    if type(held) not in (list, tuple, deque, dict):
        return []
    parts = (held, held.values()) if type(held) is dict else (held,)
    # By type, since a datapipe may hold a list of millions.
    kinds = set(map(type, itertools.chain(*parts)))
    return [] if all(_PIPES.isdisjoint(kind.__mro__) for kind in kinds) else [*itertools.chain(*parts)]


def sources(pipe: Pipe) -> list[Pipe]:
    """Return the datapipes that `pipe` reads from."""
    return [item for held in list(vars(pipe).values()) for item in (held, *_items(held)) if _is_pipe(item)]


def replace_sources(pipe: Pipe, replace: Callable[[Any], Any]) -> None:
    """Put `replace(source)` in the place of each datapipe that `pipe` reads from."""

    def new(item: Any) -> Any:
        return replace(item) if _is_pipe(item) else item

    for name, held in list(vars(pipe).items()):
        if not _items(held):
            vars(pipe)[name] = new(held)
        elif type(held) is dict:
            vars(pipe)[name] = {new(key): new(value) for key, value in held.items()}
        else:
            vars(pipe)[name] = type(held)(map(new, held))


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


def stock_name(pipe: object) -> str | None:
    """Return the class of one of torch's or torchdata's datapipes, without its suffix "IterDataPipe"."""
    is_stock = type(pipe).__module__.partition(".")[0] in ("torch", "torchdata")
    return type(pipe).__name__.removesuffix("IterDataPipe") if is_stock else None


def is_dispatcher(pipe: Pipe) -> bool:
    """Return whether `pipe` marks its source as one that must not be replicated."""
    return stock_name(pipe) == "ShardingRoundRobinDispatcher"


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
