"""This process's rank among those that share an epoch, and agreement with the others."""

import datetime
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from cellpipes._plan.seeds import derive_seed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_PEER_TIMEOUT = datetime.timedelta(minutes=30)  # As long as gloo waits.


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    # The global ranks that compare their loaders, if any do.
    peers: tuple[int, ...] = ()
    # Ranks outside the peers may be meant to get the same batches.
    has_replicas: bool = False

    @property
    def communicates(self) -> bool:
        return len(self.peers) > 1

    @property
    def can_share_draws(self) -> bool:
        """Whether a seed that one rank draws reaches every rank that needs it."""
        return not self.has_replicas and (self.communicates or self.world_size == 1)


@dataclass(frozen=True)
class Sharding:
    """The ranks that a user chose, or else those of `torch.distributed` at the time of asking."""

    chosen: Ranks | None = None

    @classmethod
    def of(
        cls,
        rank: int | None,
        world_size: int | None,
        group: "dist.ProcessGroup | None",
        mesh: "DeviceMesh | None",
        mesh_dims: str | Sequence[str] | None,
    ) -> "Sharding":
        is_numbered = rank is not None or world_size is not None
        if is_numbered + (group is not None) + (mesh is not None) > 1:
            raise ValueError("Give only one of rank with world_size, group, and mesh.")
        if mesh is not None:
            return cls(_in_mesh(mesh, mesh_dims))
        if mesh_dims is not None:
            raise ValueError("mesh_dims names dimensions of a device mesh. Pass that as mesh=.")
        if group is not None:
            return cls(_in_group(group))
        return cls(_numbered(rank, world_size) if is_numbered else None)

    def ranks(self) -> Ranks:
        if self.chosen is not None:
            return self.chosen
        if dist.is_available() and dist.is_initialized():
            return Ranks(dist.get_rank(), dist.get_world_size(), tuple(range(dist.get_world_size())))
        return Ranks()


def _numbered(rank: int | None, world_size: int | None) -> Ranks:
    if world_size == 1 and rank is None:
        return Ranks()
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            f"Give both rank and world_size, with 0 <= rank < world_size; got {rank=} and {world_size=}."
        )
    return Ranks(operator.index(rank), operator.index(world_size))


def _in_group(group: object) -> Ranks:
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in the group. Pass each rank its own data-parallel group.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup, not {type(group).__name__}. Pass a DeviceMesh as mesh=."
        )
    peers = tuple(dist.get_process_group_ranks(group))
    return Ranks(dist.get_rank(group), len(peers), peers, len(peers) < dist.get_world_size())


def _in_mesh(mesh: "DeviceMesh", dims: str | Sequence[str] | None) -> Ranks:
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise TypeError(
            f"mesh must be a DeviceMesh, not {type(mesh).__name__}. Pass a ProcessGroup as group=."
        )
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("This rank is not in the mesh. Pass each rank a mesh that holds it.")
    names = tuple(mesh.mesh_dim_names or ())
    wanted = {dims} if isinstance(dims, str) else set(dims or ())
    if not wanted <= set(names) or (not wanted and mesh.ndim > 1):
        raise ValueError(
            f'mesh_dims must name the data-parallel dimensions of the mesh, as in mesh_dims="dp". '
            f"It has {mesh.ndim}, with the names {list(names)}, and mesh_dims is {dims!r}."
        )
    rank, world_size = 0, 1
    for dim in sorted(map(names.index, wanted)) or [0]:
        rank, world_size = rank * mesh.size(dim) + coordinate[dim], world_size * mesh.size(dim)
    peers = tuple(mesh.mesh.flatten().tolist())
    return Ranks(rank, world_size, peers, len(peers) < dist.get_world_size())


def gather(value: Any, peers: tuple[int, ...]) -> list[Any]:
    """Return each peer's `value`. No GPU need have been chosen, and no process group is made."""
    if dist.get_backend() != "gloo" or len(peers) < dist.get_world_size():
        try:
            return _gather_through_store(value, peers)
        except dist.DistError as error:
            error.add_note(f"The ranks {list(peers)} must all make this call, or none of them.")
            raise
    # Unlike the store, gloo notices at once that a rank has died.
    values = [None] * len(peers)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
        dist.all_gather_object(values, value)
    return [values[peer] for peer in peers]


def _gather_through_store(value: Any, peers: tuple[int, ...]) -> list[Any]:
    """Use the store through which the ranks met, which they can all reach whatever their backend."""
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"cellpipes/{derive_seed(*peers)}", c10d._get_default_store())
    own, leader = dist.get_rank(), min(peers)
    call = store.add(f"calls/{own}", 1)
    offers = [f"{call}/offer/{peer}" for peer in peers]
    receipts = [f"{call}/receipt/{peer}" for peer in peers if peer != leader]
    store.set(f"{call}/offer/{own}", pickle.dumps(value))
    if own == leader:
        store.wait(offers, _PEER_TIMEOUT)
        # Equal values become one object, which pickle sends once.
        distinct: dict[bytes, bytes] = {}
        payloads = [distinct.setdefault(payload, payload) for payload in map(store.get, offers)]
        store.set(f"{call}/all", pickle.dumps(payloads))
        store.wait(receipts, _PEER_TIMEOUT)  # The store may end with this process.
        for key in (*offers, *receipts, f"{call}/all"):
            store.delete_key(key)
    else:
        store.wait([f"{call}/all"], _PEER_TIMEOUT)
        payloads = pickle.loads(store.get(f"{call}/all"))
        store.set(f"{call}/receipt/{own}", b"1")
    return list(map(pickle.loads, payloads))


class SameCall:
    """Tells, with no waiting, whether another rank has begun the call that `describe` names.

    Each rank numbers its own calls of that name, so a second call is not taken for another rank's first.
    """

    def __init__(self, describe: Callable[[], str]) -> None:
        self._store: Any = None
        self._has_joined = self._has_peers = False
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            c10d: Any = dist.distributed_c10d
            self._store = c10d.PrefixStore(f"cellpipes/{describe()}", c10d._get_default_store())
            self._key = f"ranks/{self._store.add(f'calls/{dist.get_rank()}', 1)}"

    def join(self) -> None:
        self._has_joined = True
        self._has_peers = self._store is not None and self._store.add(self._key, 1) > 1

    def has_peers(self) -> bool:
        return self._has_peers or (
            self._store is not None and self._store.add(self._key, 0) > self._has_joined
        )


def differences(ours: dict[str, Any], theirs: dict[str, Any], our_name: str, their_name: str) -> str:
    """Show both sides of each entry that differs, a line each."""
    return "".join(
        f"\n  {key}: {ours.get(key)!r} {our_name}, {theirs.get(key)!r} {their_name}"
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
    )


def require_agreement(description: dict[str, Any], peers: tuple[int, ...]) -> None:
    descriptions = gather(description, peers)
    for rank, other in zip(peers, descriptions, strict=True):
        if found := differences(descriptions[0], other, f"on rank {peers[0]}", f"on rank {rank}"):
            raise ValueError(
                f"The ranks disagree, so cells would be repeated or lost:{found}\n"
                "Build the same pipe on every rank and iterate it equally often. For a loader that is one "
                "rank's own, pass rank=0, world_size=1."
            )
