"""Seeds and default devices around users' code."""

import contextlib
import ctypes
import functools
import itertools
import operator
import random
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_NO_CHANGE = contextlib.nullcontext()
# A Mersenne Twister's 624 words and its place among them. Python and numpy copy these out one by one, which
# took most of the time of a `.map` that does nothing, so their bytes are copied where that is proved right.
_TwisterBytes = ctypes.c_char * (625 * 4)
# Its stubs lack the functions for the global bit generator.
_numpy_random: Any = np.random


def cpu_by_default() -> contextlib.AbstractContextManager[Any]:
    """Make the CPU the default device. Never hold this across a `yield`: it would reach the caller."""
    # A default device is a torch function mode. With none active, adding one would only slow torch down.
    return torch.device("cpu") if torch.overrides.has_torch_function((None,)) else _NO_CHANGE


def iterate_on_cpu(items: Iterator[T]) -> Iterator[T]:
    """Iterate with the CPU as default device for `items` alone, and keep no reference to an item."""
    while True:
        with cpu_by_default():
            ready = list(itertools.islice(items, 1))
        if not ready:
            return
        yield ready.pop()


def resolve_seed(seed: int | torch.Generator | None) -> int:
    """Turn a `seed=` argument into a number. None draws from torch's CPU generator."""
    if seed is None or isinstance(seed, torch.Generator):
        device = "cpu" if seed is None else seed.device
        # Below 2**53, so that a checkpoint survives any JSON reader.
        return int(torch.randint(1 << 53, (), generator=seed, device=device).item())
    try:
        return operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer, a torch.Generator or None, not {seed!r}.") from None


def seed_globals(seed: int) -> None:
    """Seed the global CPU generators of Python, numpy and torch, and no accelerator's."""
    random.seed(seed)
    np.random.seed((seed >> 32) ^ (seed & 0xFFFFFFFF) ^ 0x5BD1E995)  # Apart from torch's, the same algorithm.
    torch.default_generator.manual_seed(seed)


def _bytes_of_python(generator: random.Random) -> Any:
    return _TwisterBytes.from_address(id(generator) + object.__basicsize__)


def _bytes_of_numpy(generator: np.random.MT19937) -> Any:
    return _TwisterBytes.from_address(generator.ctypes.state_address)


@functools.cache
def _knows_twisters() -> bool:
    """Return whether the states lie in memory as they have in every version so far."""
    if sys.implementation.name != "cpython":
        return False
    python, numpy = random.Random(0), np.random.MT19937(0)
    *words, place = python.getstate()[1]
    own: Any = numpy.state["state"]
    expected = struct.pack("i624I", place, *words), struct.pack("624Ii", *own["key"], own["pos"])
    return (_bytes_of_python(python).raw, _bytes_of_numpy(numpy).raw) == expected


class user_code:
    """Run a user's callable on the CPU, with global generators that are seeded now and restored after.

    Those of the GPUs are seeded too, once CUDA has started: starting it here would spoil later forks.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._of_torch = [(each, each.get_state()) for each in (torch.default_generator, *on_gpus)]
        self._restore = _save_python_and_numpy()
        seed_globals(self._seed)
        for generator in on_gpus:
            generator.manual_seed(self._seed)
        self._device = cpu_by_default()
        self._device.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._device.__exit__(*error)
        self._restore()
        for generator, state in self._of_torch:
            generator.set_state(state)


def _save_python_and_numpy() -> Callable[[], None]:
    """Return a function that restores their global generators, which must be seeded or restored next."""
    python: Any = random._inst
    bits = _numpy_random.get_bit_generator()
    if type(bits) is not np.random.MT19937 or not _knows_twisters():
        states = random.getstate(), np.random.get_state(legacy=False)
        _numpy_random.set_bit_generator(bits)  # Seeding another kind would keep a waiting normal number.

        def restore_states() -> None:
            random.setstate(states[0])
            _numpy_random.set_bit_generator(bits)
            np.random.set_state(states[1])

        return restore_states
    of_python, of_numpy = _bytes_of_python(python), _bytes_of_numpy(bits)
    saved = of_python.raw, python.gauss_next, of_numpy.raw
    # Normal numbers come in pairs. If the second of one is waiting, drawing it leaves the state as it was.
    normal = np.random.standard_normal()
    was_waiting = of_numpy.raw == saved[2]

    def restore_bytes() -> None:
        with bits.lock:  # Another thread may be drawing, without the GIL.
            of_python.raw, python.gauss_next, of_numpy.raw = saved
        _numpy_random.set_bit_generator(bits)  # This drops a waiting number.
        if was_waiting:
            np.random.set_state({**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": normal})

    return restore_bytes


def name_of(function: object) -> str:
    """Name a user's callable for an error or a repr."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__)).rpartition("<locals>.")[2]


def require_result(result: T | None, function: object, role: str) -> T:
    """Refuse the None of a function that forgot its `return`."""
    if result is None:
        code = getattr(function, "__code__", None)
        where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        raise TypeError(f"The {role} {name_of(function)}{where} returned None. It must return its result.")
    return result
