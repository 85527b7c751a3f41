import contextlib

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

import cellpipes

from torchdata.datapipes.iter import IterableWrapper  # isort: skip  # cellpipes makes it importable.


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, number):
        image = torch.full((3, 4, 4), float(number)) + torch.rand(3, 4, 4)
        return torch.from_numpy(image.numpy()), number


def cells():
    return cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(np.arange(1.0, 25).reshape(12, 2))))


def values_of(pipe):
    return pipe.map(lambda batch: batch["X"] + torch.zeros(1))


PIPES = {
    "shuffle": lambda: values_of(cells().shuffle().batch(4).log1p("X").select("X", [1]).densify().pin()),
    "half floats": lambda: values_of(cells().shuffle().batch(4).densify(dtype=torch.bfloat16)),
    "sample": lambda: values_of(cells().sample(weights=np.arange(12)).batch(4).densify()),
    "sampler": lambda: values_of(
        cells().batch_from(BatchSampler(RandomSampler(range(12)), 4, False)).densify()
    ),
    "images": lambda: cellpipes.itemwise(Images()).shuffle().batch(4).map(lambda pair: pair[0]),
    "torchdata": lambda: IterableWrapper(range(12)).shuffle().batch(4).collate(),
    "torchdata, sharded": lambda: IterableWrapper(range(12)).shuffle().sharding_filter().map(torch.tensor),
}


@contextlib.contextmanager
def set_default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def two_epochs(name, workers, default):
    torch.manual_seed(0)
    seen = []
    with cellpipes.Loader(PIPES[name](), workers=workers) as loader:
        for _ in range(2):
            seen.append([])
            for batch in loader:
                assert batch.device.type == "cpu"
                assert torch.empty(1).device.type == default
                seen[-1].append(batch.tolist())
    return seen


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("setting", [torch.device, set_default_device])
@pytest.mark.parametrize("name", PIPES)
def test_the_order_is_that_of_the_cpu_and_the_loop_keeps_its_default(name, setting, default):
    expected = two_epochs(name, 0, "cpu")
    assert expected[0] != expected[1]
    with setting(default):
        assert two_epochs(name, 0, default) == expected
        assert two_epochs(name, 2, default) == expected


def test_direct_iteration_and_fetch_under_a_default_device():
    sampler = BatchSampler(WeightedRandomSampler(torch.ones(12), 12), 4, False)
    with torch.device("meta"):
        for batch in cells().batch_from(sampler).tokenize("X", 2):
            assert torch.empty(1).is_meta
            assert batch["X"].to_dense().device.type == batch["X"].to_torch().device.type == "cpu"
            assert batch["X_tokens"].tolist() == [[1, 0]] * 4
        assert cells().fetch([1])["X"].to_dense(torch.float16).tolist() == [[3, 4]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_seed_takes_a_generator(device):
    def order(seed):
        with torch.device("meta"):
            [batch] = cells().shuffle(seed=torch.Generator(device).manual_seed(seed)).batch(12)
        return batch["index"].tolist()

    assert order(0) == order(0) != order(1)
