"""A team of the ranks of `torch.distributed`.

They talk through a gloo group of their own, whatever their backend. No NCCL collective then waits while files
are read, no GPU need have been chosen, and a rank that dies is noticed by its closed sockets.

Each step begins with an exchange in which every rank says what it is doing and whether it has failed. Leaving
the block is such a step too, so a rank never waits for one that has raised or that makes fewer calls.
"""

import bisect
import contextlib
import datetime
import pickle
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from cellpipes._engine.ranks import differences, gather
from cellpipes._engine.workers import PickledError
from cellpipes._runtime.parts import Call, Progress, Team, Work, halves, run_branches, using
from cellpipes._types import Array

T = TypeVar("T")

# Ranks that have just met connect within this time, or not at all.
_CONNECT_TIMEOUT = datetime.timedelta(minutes=5)
# A rank may read for hours after the others have finished.
_WORK_TIMEOUT = datetime.timedelta(days=7)
# How often a rank that is reading asks whether another has failed.
_ASK_SECONDS = 1.0
# Devices round differently, above all in half precision.
_TOLERANCE = 0.01
_LEAVING = "the end of the block"
_SAME_CALLS = "Inside cellpipes.parallel(), every rank must make the same calls on the same cells."


class _Failure(NamedTuple):
    """An error, in place of a result."""

    rank: int
    error: PickledError


class _AbandonedError(Exception):
    """Ends a rank's reading once another has failed."""


class RankTeam(Team):
    def __init__(self, peers: tuple[int, ...]) -> None:
        self._peers, self._own = peers, peers.index(dist.get_rank())
        offers = gather((_SAME_CALLS, secrets.token_hex(8)), peers)
        if not all(isinstance(offer, tuple) and offer[:1] == (_SAME_CALLS,) for offer in offers):
            raise RuntimeError(f"The ranks {list(peers)} must all enter cellpipes.parallel(), or none.")
        c10d: Any = dist.distributed_c10d
        self._store = c10d.PrefixStore(f"cellpipes/{offers[0][1]}", c10d._get_default_store())
        # `new_group` would need the ranks outside `peers` too, and change the numbers of the user's groups.
        self._group: Any = c10d.ProcessGroupGloo(self._store, self._own, len(peers), _CONNECT_TIMEOUT)
        self._n_exchanges = 0
        # This rank's latest error, which it raises as it is.
        self._error: Exception | None = None

    def agree(self, describe: Callable[[], Call]) -> None:
        call = self._attempt(describe)
        self._exchange(*(({}, call) if isinstance(call, _Failure) else (call, None)))

    def agree_on_values(self, find: Callable[[], Array]) -> None:
        first, *others = self._exchange({"call": "first batch"}, self._attempt(find))
        for rank, other in zip(self._peers[1:], others, strict=True):
            if len(other) != len(first) or np.linalg.norm(other - first) > _TOLERANCE * np.linalg.norm(first):
                raise ValueError(
                    f"The ranks disagree: the same first batch has other values on rank {rank} than on rank "
                    f"{self._peers[0]}, so the result would be a mix. A function in .map must do the same on "
                    "every rank. Give all the same model and weights, and draw with .map(fn, rng=True)."
                )

    def lead(self, function: Callable[[], T]) -> T:
        found: T = self._exchange({"call": "cache"}, None if self._own else self._attempt(function))[0]
        return found

    def complete(self, work: Work[T], progress: Progress) -> T:
        size, whole = len(self._peers), range(work.n_parts)
        edges = [work.n_parts * rank // size for rank in range(size + 1)]
        own = _branches_within(whole, range(edges[self._own], edges[self._own + 1]))
        alarm = f"failed/{self._n_exchanges}"
        results: Any = self._attempt(run_branches, work, own, self._watching(alarm, progress)) if own else []
        if has_failed := isinstance(results, _Failure):
            self._store.set(alarm, b"1")
        self._exchange({"call": work.name, "parts": work.n_parts}, results if has_failed else None)
        done = dict(zip(own, results, strict=True))
        del results

        def owner(part: int) -> int:
            return bisect.bisect_right(edges, part) - 1

        def merge(parts: range) -> Any:
            """All ranks walk the tree in one order. A branch's result ends up with its first part's owner."""
            if owner(parts[0]) == owner(parts[-1]):
                return done.pop(parts, None)
            (receiver, earlier), (sender, later) = ((owner(half[0]), merge(half)) for half in halves(parts))
            later = self._pass_on(later, sender, receiver)
            if self._own != receiver:
                return None
            failures = [each for each in (earlier, later) if isinstance(each, _Failure)]
            return failures[0] if failures else self._attempt(work.merge, earlier, later)

        # The result spreads to twice as many ranks in each round.
        result, first = merge(whole), owner(0)
        for place in range(1, size):
            sender = place - (1 << (place.bit_length() - 1))
            result = self._pass_on(result, (first + sender) % size, (first + place) % size)
        self._raise_any([result])
        found: T = result
        return found

    def leave(self, error: BaseException | None) -> None:
        """End the block. Without an error of its own, a rank raises that of another."""
        try:
            if self._group is not None and error is None:
                self._exchange({"call": _LEAVING}, None)
            elif self._group is not None and isinstance(error, Exception):
                with contextlib.suppress(Exception):
                    self._exchange({"call": _LEAVING}, _Failure(self._own, PickledError(error, pickle.dumps)))
        finally:
            self._group = self._error = None  # After Ctrl-C, the others notice its closed sockets.

    def _watching(self, alarm: str, progress: Progress) -> Progress:
        due = time.monotonic() + _ASK_SECONDS

        def watch(count: int) -> None:
            nonlocal due
            if self._own == 0:  # One bar stands for all.
                progress(count * len(self._peers))
            if time.monotonic() > due:
                due = time.monotonic() + _ASK_SECONDS
                if self._store.check([alarm]):
                    raise _AbandonedError

        return watch

    def _attempt(self, function: Callable[..., T], *arguments: Any) -> T | _Failure | None:
        try:
            with using(None):
                return function(*arguments)
        except _AbandonedError:
            return None
        except Exception as error:
            self._error = error
            return _Failure(self._own, PickledError(error, pickle.dumps))

    def _raise_any(self, outcomes: list[Any]) -> None:
        failures = {each.rank: each.error for each in outcomes if isinstance(each, _Failure)}
        own, self._error = self._error, None
        if own is not None and self._own in failures:
            raise own
        for rank, error in failures.items():
            raise error.rebuild(f"rank {self._peers[rank]}")

    def _exchange(self, call: Call, outcome: object) -> list[Any]:
        """Return each rank's `outcome`. Raise on all if one has failed, or is making another call."""
        self._n_exchanges += 1
        data = _as_tensor((call, outcome))
        sizes = self._all_gather(torch.from_numpy(np.array([len(data)])))
        padded = torch.from_numpy(np.pad(data.numpy(), (0, max(map(int, sizes)) - len(data))))
        calls, outcomes = zip(
            *(pickle.loads(each.numpy().data) for each in self._all_gather(padded)), strict=True
        )
        if any(each.get("call") == _LEAVING for each in calls):
            self._close()
        self._raise_any(list(outcomes))
        for rank, other in zip(self._peers, calls, strict=True):
            # Where the methods differ, the rest says nothing.
            keys = {**calls[0], **other} if calls[0]["call"] == other["call"] else ["call"]
            first, second = ({key: each.get(key) for key in keys} for each in (calls[0], other))
            if found := differences(first, second, f"on rank {self._peers[0]}", f"on rank {rank}"):
                raise ValueError(f"The ranks disagree:{found}\n{_SAME_CALLS}")
        return list(outcomes)

    def _close(self) -> None:
        """Close the sockets once all have read their last message, which might be lost otherwise."""
        with contextlib.suppress(dist.DistError):  # The store may have ended with a rank that was faster.
            self._store.set(f"left/{self._own}", b"1")
            self._store.wait([f"left/{rank}" for rank in range(len(self._peers))], _CONNECT_TIMEOUT)
        self._group = None

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        options.timeout = _WORK_TIMEOUT
        with self._talking() as group:
            found = [torch.empty_like(own, device="cpu") for _ in self._peers]
            group.allgather([found], [own], options).wait()
        return found

    def _pass_on(self, value: Any, sender: int, receiver: int) -> Any:
        """Return the sender's `value` on the receiver, and on any other rank its own."""
        if sender == receiver or self._own not in (sender, receiver):
            return value
        with self._talking() as group:
            if self._own == sender:
                data = _as_tensor(value)
                for message in (torch.from_numpy(np.array([len(data)])), data):
                    group.send([message], receiver, 0).wait(_WORK_TIMEOUT)
                return value
            size = torch.from_numpy(np.zeros(1, np.int64))
            group.recv([size], sender, 0).wait(_WORK_TIMEOUT)
            data = torch.from_numpy(np.empty(int(size), np.uint8))
            group.recv([data], sender, 0).wait(_WORK_TIMEOUT)
            return pickle.loads(data.numpy().data)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Any]:
        """Lend the group. After any failure it is closed, which the ranks that are still waiting notice."""
        group, self._group = self._group, None
        if group is None:
            raise RuntimeError(f"Another rank has left the block, or has died. {_SAME_CALLS}")
        try:
            with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
                yield group
        except RuntimeError as error:
            error.add_note("Another rank of cellpipes.parallel() has probably died. Look at its output.")
            raise
        self._group = group


def _as_tensor(value: object) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(cloudpickle.dumps(value)), np.uint8))


def _branches_within(parts: range, share: range) -> list[range]:
    """Return the largest branches of the tree over `parts` that lie inside `share`."""
    if max(parts.start, share.start) >= min(parts.stop, share.stop):
        return []
    if share.start <= parts.start and parts.stop <= share.stop:
        return [parts]
    return [branch for half in halves(parts) for branch in _branches_within(half, share)]
