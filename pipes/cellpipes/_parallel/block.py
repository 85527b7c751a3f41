"""The choice of a team for a `parallel` block."""

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist

from cellpipes._engine.ranks import Sharding
from cellpipes._errors import warn
from cellpipes._parallel.pools import PoolTeam, is_pool
from cellpipes._parallel.ranks import RankTeam
from cellpipes._runtime.parts import using


@contextlib.contextmanager
def block(over: object) -> Iterator[None]:
    if is_pool(over):
        with using(PoolTeam(over)):
            yield
        return
    peers = _peers(over)
    team, error = RankTeam(peers) if len(peers) > 1 else None, None
    try:
        with using(team):
            yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if team is not None:
            team.leave(error)


def _peers(group: object) -> tuple[int, ...]:
    if group is None:
        peers = Sharding().ranks().peers
        if not peers and os.environ.get("WORLD_SIZE", "1") != "1":
            warn(
                "torch.distributed is not initialised yet, so in this block each rank does all the work. "
                "Call torch.distributed.init_process_group() before cellpipes.parallel()."
            )
        return peers
    if dist.is_available() and (
        group is dist.GroupMember.NON_GROUP_MEMBER or isinstance(group, dist.ProcessGroup)
    ):
        return Sharding.of(None, None, group, None, None).ranks().peers  # type: ignore[arg-type]
    raise TypeError(
        "cellpipes.parallel() takes a dask.distributed Client, a concurrent.futures.Executor, a ProcessGroup "
        f"such as mesh.get_group('dp'), or nothing for all ranks. It got a {type(group).__name__}."
    )
