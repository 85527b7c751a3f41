"""Seeds and default devices around users' code."""

import contextlib
import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_NO_CHANGE = contextlib.nullcontext()
# Stands in for numpy's global bit generator, whose state takes 70 µs to copy out and back.
_SPARE_BITS = np.random.MT19937(0)
_SMALL_BITS = np.random.SFC64(0)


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


def _set_numpy_aside() -> Callable[[], None]:
    """Free numpy's global generator for other draws, and return a function that restores it."""
    numpy: Any = np.random  # Its stubs lack these names.
    own, generator = numpy.get_bit_generator(), numpy.mtrand._rand
    if type(own) is np.random.MT19937 and own is not _SPARE_BITS:
        # Normal numbers come in pairs, and a swap drops the second. Only `get_state` shows whether one waits.
        generator._bit_generator = _SMALL_BITS
        try:
            has_normal = generator.get_state(legacy=False)["has_gauss"]
        finally:
            generator._bit_generator = own
        if not has_normal:
            numpy.set_bit_generator(_SPARE_BITS)
            return functools.partial(numpy.set_bit_generator, own)
    return functools.partial(np.random.set_state, np.random.get_state(legacy=False))


@contextlib.contextmanager
def user_code(seed: int) -> Iterator[None]:
    """Run a user's callable on the CPU, with global generators that are seeded now and restored after.

    Those of the GPUs are seeded too, once CUDA has started: starting it here would spoil later forks.
    """
    with cpu_by_default():
        saved = random.getstate(), torch.default_generator.get_state()
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        gpu_states = [generator.get_state() for generator in on_gpus]
        restore_numpy = _set_numpy_aside()
        try:
            seed_globals(seed)
            for generator in on_gpus:
                generator.manual_seed(seed)
            yield
        finally:
            random.setstate(saved[0])
            restore_numpy()
            torch.default_generator.set_state(saved[1])
            for generator, state in zip(on_gpus, gpu_states, strict=True):
                generator.set_state(state)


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
