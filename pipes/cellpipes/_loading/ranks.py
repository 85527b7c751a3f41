"""This process's rank, and agreement with the others."""

import operator
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_cpu_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    communicates: bool = False


def explicit_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size is None:
        return None
    if world_size == 1 and rank is None:
        return Ranks()
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            f"Give both rank and world_size, with 0 <= rank < world_size; got {rank=} and {world_size=}."
        )
    return Ranks(operator.index(rank), operator.index(world_size))


def distributed_ranks() -> Ranks:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return Ranks(dist.get_rank(), dist.get_world_size(), communicates=True)
    return Ranks()


def gather(value: Any) -> list[Any]:
    """Give every rank's `value`, over the CPU so that no GPU need have been chosen."""
    group = None
    if dist.get_backend() != "gloo":
        if dist.group.WORLD not in _cpu_groups:
            _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        group = _cpu_groups[dist.group.WORLD]
    values = [None] * dist.get_world_size()
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
        dist.all_gather_object(values, value, group=group)
    return values


def differences(ours: dict[str, Any], theirs: dict[str, Any], our_name: str, their_name: str) -> str:
    """Show both sides of each entry that differs, a line each."""
    return "".join(
        f"\n  {key}: {ours.get(key)!r} {our_name}, {theirs.get(key)!r} {their_name}"
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
    )


def require_agreement(descriptions: list[dict[str, Any]]) -> None:
    for rank, description in enumerate(descriptions):
        if found := differences(descriptions[0], description, "on rank 0", f"on rank {rank}"):
            raise ValueError(
                f"The ranks disagree, so cells would be repeated or lost:{found}\n"
                "Build the same pipe on every rank and iterate it equally often. For a loader that is one "
                "rank's own, pass rank=0, world_size=1."
            )
