import os
import random

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes


class Minibatch(dict):
    pins = 0

    def pin_memory(self):
        self.pins += 1
        return self


class Decompressing:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 10

    def __getitem__(self, indices):
        self.calls.append(indices)
        batch = Minibatch(values=torch.from_numpy(indices * 10))
        batch.call_type = indices.dtype
        return batch


class Unpicklable:
    def __reduce__(self):
        raise AssertionError("An attached object was pickled.")


@pytest.fixture
def cells():
    return cellpipes.open(anndata.AnnData(scipy.sparse.csr_matrix(np.arange(1.0, 21)[:, None])))


def test_indexed_makes_one_call_a_batch():
    dataset = Decompressing()
    batches = list(cellpipes.indexed(dataset).shuffle(seed=0).batch(4))
    assert [len(call) for call in dataset.calls] == [4, 4, 2]
    assert sorted(np.concatenate(dataset.calls)) == list(range(10))
    assert all(list(batch) == ["values"] for batch in batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batch_type_survives_and_its_own_method_is_called_once(pretend_accelerator, workers):
    sampler = BatchSampler(SequentialSampler(range(10)), 4, drop_last=False)
    with cellpipes.indexed(Decompressing()).batch_from(sampler).pin().loader(workers) as loader:
        assert len(loader) == 3
        assert [batch["values"].tolist() for batch in loader] == [[0, 10, 20, 30], [40, 50, 60, 70], [80, 90]]
    for batch in cellpipes.indexed(Decompressing()).batch_from(sampler).pin().to("meta").loader(workers):
        assert (type(batch), batch.pins, batch.call_type) == (Minibatch, 1, np.int64)
        assert batch["values"].is_meta


@pytest.mark.parametrize(
    "sampler",
    [
        BatchSampler(RandomSampler(range(10)), 4, drop_last=False),
        IterableWrapper(range(10)).shuffle().batch(4),
    ],
)
def test_a_random_sampler_gives_one_order_for_any_workers_and_a_new_one_each_epoch(cells, sampler):
    pipe = cells.subset(slice(10, 20)).batch_from(sampler)
    runs = []
    for workers in (0, 2):
        with pipe.loader(workers) as loader:
            runs.append([[row for batch in loader for row in batch["index"].tolist()] for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
    assert sorted(runs[0][0]) == list(range(10, 20))


def test_a_sampler_out_of_range_is_refused(cells):
    with pytest.raises(IndexError, match="Position 20"):
        list(cells.batch_from([[0], [20]]))


def test_a_dataset_that_reuses_its_buffer_is_not_read_ahead():
    class Reusing:
        buffer = np.zeros((2, 1))

        def __len__(self):
            return 8

        def __getitem__(self, indices):
            self.buffer[:, 0] = indices
            return {"x": self.buffer}

    pipe = cellpipes.indexed(Reusing()).batch(2).densify("x")
    assert [value for batch in pipe for value in batch["x"][:, 0].tolist()] == list(range(8))


@pytest.mark.parametrize("start_method", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_attached_objects_are_the_same_objects_and_never_pickled(cells, pretend_accelerator, start_method):
    objects = [[Unpicklable(), torch.ones(1)] for _ in range(20)]
    pipe = (
        cells.subset([3, 9, 4, 17])
        .shuffle(seed=0)
        .batch(2)
        .densify()
        .attach("extra", objects)
        .pin()
        .to("meta")
    )
    index = [batch["index"] for batch in cells.subset([3, 9, 4, 17]).shuffle(seed=0).batch(2)]
    for batch, rows in zip(pipe.loader(1, start_method=start_method), index, strict=True):
        assert all(found is objects[row] for found, row in zip(batch["extra"], rows, strict=True))


def test_attach_follows_the_index_after_a_map_and_the_rows_of_a_dataset(cells):
    names = pd.Series(list("abcdefghijklmnopqrst"), index=range(20, 0, -1))
    [batch] = cells.subset([1, 2]).batch().map(lambda b: {"index": b["index"].flip(0)}).attach("name", names)
    assert batch["name"] == ["c", "b"]
    [batch] = cellpipes.indexed(Decompressing()).subset([7, 2]).batch().attach("name", "abcdefghij")
    assert (type(batch), batch["name"]) == (Minibatch, ["h", "c"])
    with pytest.raises(ValueError, match="got 2 objects, but the source has 20 rows"):
        cells.subset([1, 2]).batch().attach("name", ["b", "c"])


def test_large_arrays_inside_objects_leave_workers_through_shared_memory():
    class Sample:
        def __init__(self, number):
            self.array = np.full((100, 1000), number, np.float32)
            self.strided = np.full((200, 1000), number, np.float32)[::2, ::2]
            self.tensor = torch.full((100_000,), number, dtype=torch.bfloat16)

    pipe = cellpipes.itemwise(
        range(12), collate=lambda numbers: [Sample(number) for number in numbers]
    ).batch(4)
    with pipe.loader(2) as loader:
        samples = [sample for batch in loader for sample in batch]
    for number, sample in enumerate(samples):
        assert (sample.array == number).all()
        assert (sample.strided == number).all()
        assert (sample.tensor == number).all()
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            shared = [
                [int(edge, 16) for edge in line.split()[0].split("-")] for line in maps if " rw-s " in line
            ]
        for address in (
            samples[0].array.ctypes.data,
            samples[0].strided.ctypes.data,
            samples[0].tensor.data_ptr(),
        ):
            assert any(start <= address < end for start, end in shared)


def test_map_randomness_follows_seed_epoch_batch_and_stage(cells):
    def draw(batch, rng):
        draws = [rng.random(), random.random(), np.random.random(), torch.rand(()).item()]
        return {"draws": batch.get("draws", []) + draws}

    def run(seed, workers):
        with (
            cells.shuffle(seed=seed)
            .batch(5)
            .map(draw, rng=True)
            .map(draw, rng=True)
            .loader(workers) as loader
        ):
            return [value for _ in range(2) for batch in loader for value in batch["draws"]]

    assert run(0, 0) == run(0, 2)
    assert len({*run(0, 0), *run(1, 0)}) == 2 * 2 * 4 * 8


def test_densify_finds_scipy_and_torch_sparse_values_anywhere():
    values = [
        scipy.sparse.eye(2, dtype=int),
        {"deep": (torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr())},
    ]
    labels = torch.arange(2)
    [(first, nested, kept)] = cellpipes.Densify(IterableWrapper([(*values, labels)], deepcopy=False))
    assert all(torch.equal(value, torch.eye(2)) for value in (first, *nested["deep"]))
    assert first.dtype == torch.float32
    assert kept is labels
    [batch] = cellpipes.indexed(scipy.sparse.eye(3, format="csr")).subset([2, 0]).batch().densify()
    assert batch.tolist() == [[0, 0, 1], [1, 0, 0]]
