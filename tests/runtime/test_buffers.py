import numpy as np
import pytest
import torch

from cellpipes._engine.channel import SharedPool
from cellpipes._runtime.resources import BufferPool

SHAPE, FLOAT = (100, 1000), np.dtype(np.float32)


@pytest.fixture(params=[BufferPool, SharedPool])
def pool(request):
    return request.param()


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array,
        lambda array: array[3:5].T[::2],
        lambda array: array.view(np.uint8)[:0],
        lambda array: memoryview(array),
        lambda array: torch.from_numpy(array)[7].detach(),
        lambda array: torch.from_numpy(array).untyped_storage(),
    ],
)
def test_a_buffer_is_reused_once_nothing_refers_to_it(pool, keep):
    first = pool.allocate(SHAPE, FLOAT)
    address, kept = first.ctypes.data, keep(first)
    del first
    second = pool.allocate(SHAPE, FLOAT)
    assert second.ctypes.data != address
    del kept
    assert pool.allocate(SHAPE, FLOAT).ctypes.data == address


def test_arrays_in_use_never_overlap(pool):
    rng, held = np.random.default_rng(0), {}
    for number in range(600):
        slot = rng.integers(90)  # More than the pool keeps track of.
        if slot in held:
            array, value = held.pop(slot)
            assert (array == value).all()
        size = int(rng.choice([0, 10, 20_000, 30_000, 90_000]) * rng.uniform(1, 1.3))
        array = pool.allocate((size,), np.dtype(np.int32))
        assert array.shape == (size,)
        assert size < 20_000 or array.ctypes.data % 64 == 0
        array[:] = number
        held[slot] = array, number
