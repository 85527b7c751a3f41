"""Which GPU the rows, the batches and the pinning go to, with stand-ins for the calls to `torch.cuda`."""

import contextlib
import gc
import pickle
import threading
import time
import weakref

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch

import cellpipes
from cellpipes._cache import build
from cellpipes._compile import transfer
from cellpipes._feeds import derive
from cellpipes._stages import device as devices
from cellpipes._values import accelerator

COUNTS = scipy.sparse.random(
    90, 40, 0.3, "csr", "f4", random_state=0, data_rvs=lambda n: np.arange(n) % 9 + 1
)


class PretendGPUs:
    """Keeps all tensors on the CPU, and records the GPUs that were named. Each thread has its current one."""

    def __init__(self):
        self.count, self._local = 4, threading.local()
        # For each cache that was uploaded: its GPU, and a weak reference to its bytes.
        self.caches = []
        self.sent_to, self.pinned_for, self.asked_for_room = set(), set(), set()

    def current(self):
        return getattr(self._local, "index", 0)

    def set_device(self, index):
        self._local.index = index

    @contextlib.contextmanager
    def device(self, index):
        before = self.current()
        self.set_device(index)
        yield
        self.set_device(before)

    def holding(self):
        gc.collect()
        return [index for index, buffer in self.caches if buffer() is not None]

    def used(self):
        return {index for index, _ in self.caches} | self.sent_to | self.pinned_for | self.asked_for_room


@pytest.fixture
def gpus(monkeypatch):
    gpus, empty, to = PretendGPUs(), torch.empty, torch.Tensor.to

    def is_cuda(device):
        return isinstance(device, torch.device) and device.type == "cuda"

    def allocate(*shape, device=None, **options):
        if not is_cuda(device):
            return empty(*shape, device=device, **options)
        tensor = empty(*shape, **options)
        gpus.caches.append((device.index, weakref.ref(tensor)))
        return tensor

    class Upload:
        is_shared = False

        def __init__(self, device, copy, **options):
            gpus.sent_to.add(device.index)
            self._value = copy()

        def receive(self, tensors_of):
            return self._value

    def pinned(tensor):
        gpus.pinned_for.add(gpus.current())
        return tensor

    for module, replaced in {
        torch: {"empty": allocate},
        torch.Tensor: {
            "to": lambda self, target, *a, **k: self if is_cuda(target) else to(self, target, *a, **k)
        },
        torch.cuda: {
            "is_available": lambda: True,
            "device_count": lambda: gpus.count,
            "current_device": gpus.current,
            "device": gpus.device,
            "mem_get_info": lambda device: gpus.asked_for_room.add(device.index) or (1 << 30, 1 << 30),
            "memory_reserved": lambda device: 0,
            "memory_allocated": lambda device: 0,
        },
        accelerator: {
            "can_pin": lambda: True,
            "current_index": gpus.current,
            "use_index": gpus.set_device,
            "is_pinned": lambda tensor: False,
            "pin": pinned,
            "pinned_empty": lambda shape, dtype: pinned(empty(shape, dtype=dtype)),
        },
        transfer: {"Upload": Upload},
        devices: {"Upload": Upload},
    }.items():
        for name, value in replaced.items():
            monkeypatch.setattr(module, name, value)
    return gpus


def cells():
    return cellpipes.open(anndata.AnnData(COUNTS.copy()))


def assert_gives(pipe, expected=None):
    expected = COUNTS.toarray() if expected is None else expected
    np.testing.assert_array_equal(torch.cat([batch["X"] for batch in pipe]), expected)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_cache_goes_to_the_gpu_that_is_current_when_the_loader_runs(gpus, tmp_path, in_folder):
    """Lightning sets each rank's GPU after the script has made its cache, pipe and loader."""
    cached = cells().cache(tmp_path if in_folder else None, device="cuda")
    pipe = cached.subset(np.arange(10, 80)).select("X", [7, 2, 30]).batch(16).densify()
    assert "cached on cuda" in repr(pipe)
    with pipe.loader() as loader:
        assert not gpus.used()
        gpus.set_device(2)
        for _ in range(2):
            assert_gives(loader, COUNTS[10:80, [7, 2, 30]].toarray())
    assert gpus.used() == {2}
    assert len(gpus.caches) == 1


@pytest.mark.parametrize("between", [lambda pipe: pipe, lambda pipe: pipe.pin().map(dict)])
def test_a_later_to_names_the_gpu_of_a_cache(gpus, between):
    assert_gives(between(cells().cache(device="cuda").batch(16)).to("cuda:3").densify())
    assert gpus.used() == {3}
    assert len(gpus.caches) == 1


@pytest.mark.parametrize(("count", "device", "index"), [(1, "cuda", 0), (4, "cuda:2", 2)])
def test_a_cache_whose_gpu_is_known_is_uploaded_at_once(gpus, count, device, index):
    gpus.count = count
    cached = cells().cache(device=device)
    assert gpus.holding() == [index]
    assert f"cached on cuda:{index}" in repr(cached)


def test_statistics_leave_the_gpus_alone(gpus):
    cached = cells().cache(device="cuda")
    pipe = cached.batch(16).normalize("X").log1p("X").to("cuda").densify()
    expected = cells().batch(16).normalize("X").log1p("X").statistics("X")
    np.testing.assert_allclose(pipe.statistics("X")["mean"], expected["mean"])
    np.testing.assert_allclose(cached.batch().statistics("X")["mean"], COUNTS.toarray().mean(0), rtol=1e-6)
    np.testing.assert_array_equal(cached.qc("X"), cells().qc("X"))
    np.testing.assert_array_equal(cached.highly_variable("X", 5), cells().highly_variable("X", 5))
    cached.batch().normalize("X", None)  # It takes the median of the totals.
    assert not gpus.used()


def test_a_cache_leaves_the_gpu_on_which_the_script_looked_at_a_batch(gpus):
    cached = cells().cache(device="cuda")
    pipe = cached.batch(16).densify()
    next(iter(pipe)), cached.fetch([3])
    assert gpus.holding() == [0]
    gpus.set_device(1)
    assert_gives(pipe)
    assert gpus.holding() == [1]


def test_two_loaders_on_two_gpus_do_not_move_a_cache_to_and_fro(gpus):
    pipe = cells().cache(device="cuda").batch(1).densify()
    for first, second in zip(pipe.to("cuda:1"), pipe.to("cuda:2"), strict=True):
        assert torch.equal(first["X"], second["X"])
    assert sorted(index for index, _ in gpus.caches) == [1, 2]


def test_a_cache_can_be_pickled_for_spawned_ranks(gpus):
    pipe = cells().cache(device="cuda").batch(16).densify()
    for index in (1, 2):  # Before its upload, and after.
        copy = pickle.loads(pickle.dumps(pipe))
        gpus.set_device(index)
        assert_gives(copy)
        assert gpus.caches[-1][0] == index
        assert_gives(pipe)


def test_a_late_upload_that_does_not_fit_gives_its_size(gpus, monkeypatch):
    pipe, allocate = cells().cache(device="cuda").batch(16).to("cuda:1"), torch.empty

    def refuse(*shape, device=None, **options):
        if device == torch.device("cuda:1"):
            raise torch.OutOfMemoryError
        return allocate(*shape, device=device, **options)

    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(MemoryError, match=r"need about .*B in a cache, and cuda:1 has"):
        list(pipe)


@pytest.mark.parametrize(
    "pipe",
    [
        lambda: cells().batch(16).densify().map(dict).pin(),
        lambda: cells().batch(16).map(dict).densify().pin(),
        lambda: cells().batch(16).tokenize("X", 4).pin(),
        lambda: cellpipes.indexed(torch.arange(40)).batch(16).pin(),
    ],
    ids=["after a map", "in place after a map", "on threads", "a user's dataset"],
)
def test_pinning_is_for_the_gpu_that_batches_go_to(gpus, pipe):
    assert list(pipe().to("cuda:1"))
    assert gpus.pinned_for == gpus.used() == {1}
    assert gpus.current() == 0


def test_threads_read_a_cache_on_a_device_one_at_a_time(monkeypatch):
    """Metal aborts if two threads call it at once, as those that make a narrower cache would."""
    monkeypatch.setattr(derive, "_as_device", torch.device)
    cached = cells().cache(device="cpu")
    inside, most, threads, cpu = [], [], set(), torch.Tensor.cpu

    def slowly(tensor):
        inside.append(tensor), threads.add(threading.get_ident())
        time.sleep(0.01)
        most.append(len(inside)), inside.pop()
        return cpu(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", slowly)
    monkeypatch.setattr(build, "usable_cpus", lambda: 4)
    monkeypatch.setattr(build.Build, "_divide", lambda self: np.array_split(np.arange(90), 9))
    assert_gives(cached.select("X", [5, 1]).batch(16).densify(), COUNTS[:, [5, 1]].toarray())
    assert len(threads) > 1
    assert max(most) == 1


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_cache_follows_the_current_one_of_real_gpus():
    pipe = cells().cache(device="cuda").batch(16).densify()
    for index in (1, 0):
        with torch.cuda.device(index):
            found = torch.cat([batch["X"] for batch in pipe])
        assert found.device == torch.device("cuda", index)
        np.testing.assert_array_equal(found.cpu(), COUNTS.toarray())
