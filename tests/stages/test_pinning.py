import collections
import dataclasses
import threading
from collections.abc import Mapping

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from cellpipes import PinMemory
from cellpipes._values import pinning

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    values: object
    note: str = "kept"


class Chunk(dict):
    pins = 0

    def pin_memory(self):
        pinned = Chunk(self)
        pinned.pins = self.pins + 1
        return pinned


class Box:
    def __init__(self, content):
        self.content = content


def pinned(value, handlers=None):
    [result] = PinMemory(IterableWrapper([value], deepcopy=False), handlers)
    return result


def counts(dense=False):
    values = scipy.sparse.random(40, 9, 0.4, "csr", "f4", random_state=0)
    return anndata.AnnData(values.toarray() if dense else values)


def test_a_mixed_batch_pins_what_can_be_pinned(pretend_accelerator):
    ready = pretend_accelerator.pin(torch.ones(2))
    batch = {
        "cpu": torch.arange(3),
        "expanded": torch.ones(1).expand(4),
        "device": torch.ones(2, device="meta"),
        "ready": ready,
        "coo": torch.eye(3).to_sparse(),
        "torch csr": torch.eye(3).to_sparse_csr(),
        "ours": cellpipes.CSR(scipy.sparse.eye(3)),
        "scipy": scipy.sparse.eye(3),
        "names": ["a", "b"],
        "none": None,
    }
    result = pinned(batch)
    for key in ("device", "ready", "scipy", "names", "none"):
        assert result[key] is batch[key]
    parts = [result["cpu"], result["expanded"], result["coo"].values(), result["coo"].indices()]
    parts += [result["torch csr"].values(), result["torch csr"].col_indices(), result["ours"].indptr]
    assert all(map(pretend_accelerator.is_pinned, parts))
    assert all(torch.equal(result[key].to_dense(), torch.eye(3)) for key in ("coo", "torch csr", "ours"))
    assert not pretend_accelerator.is_pinned(batch["cpu"])
    assert pinned(result) is result


@pytest.mark.parametrize("workers", [0, 1])
def test_cell_numbers_are_right_past_int16(workers):
    values = scipy.sparse.csr_matrix(np.arange(1, 70_001, dtype=np.float32)[:, None])
    with cellpipes.open(anndata.AnnData(values)).batch(70_000).densify().pin().loader(workers) as loader:
        [batch] = loader
    assert batch["index"].dtype == torch.int64
    assert batch["index"].tolist() == (batch["X"][:, 0] - 1).tolist() == list(range(70_000))


class Handmade(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Pair(0, x), lambda pair: pair.right),
        (Record, lambda record: record.values),
        (lambda x: (x,), lambda items: items[0]),
        (lambda x: [[x]], lambda items: items[0][0]),
        (lambda x: collections.OrderedDict(x=x), lambda items: items["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda items: items["x"]),
        (lambda x: collections.UserDict(x=x), lambda items: items["x"]),
        (lambda x: Handmade(x=x), lambda items: items["x"]),
        (lambda x: cellpipes.Batch(x=x), lambda items: items["x"]),
    ],
)
def test_containers_keep_their_type_and_the_input_is_unchanged(pretend_accelerator, wrap, unwrap):
    tensor = torch.ones(2)
    value = wrap(tensor)
    result = pinned(value)
    assert type(result) is type(value)
    assert pretend_accelerator.is_pinned(unwrap(result))
    [moved] = cellpipes.Batches(IterableWrapper([value], deepcopy=False)).to("meta")
    assert type(moved) is type(value)
    assert unwrap(moved).is_meta
    assert unwrap(value) is tensor
    plain = wrap("nothing to pin")
    assert pinned(plain) is plain


def test_the_most_specific_class_wins_then_stage_then_registry_then_method(pretend_accelerator, monkeypatch):
    monkeypatch.setattr(pinning, "REGISTERED", {})
    assert pinned([Chunk()], {dict: lambda value, pin: "dict handler"})[0].pins == 1
    PinMemory.register(Chunk)(lambda value, pin: "registered")
    assert pinned(Chunk()) == "registered"
    assert pinned(Chunk(), {Chunk: lambda value, pin: "stage"}) == "stage"

    class Special(Chunk):
        def pin_memory(self):
            return "own method"

    assert pinned(Special(), {Chunk: lambda value, pin: "stage"}) == "own method"
    assert pinned(Handmade(), {Mapping: lambda value, pin: "abstract"}) == "abstract"
    result = pinned({"deep": [Box(torch.ones(1))]}, {Box: lambda box, pin: Box(pin(box.content))})
    assert pretend_accelerator.is_pinned(result["deep"][0].content)


def test_with_no_accelerator_handlers_run_and_nothing_is_pinned(no_accelerator):
    batch = {"tensor": torch.ones(1), "chunk": Chunk(), "box": Box(1)}
    result = pinned(batch, {Box: lambda box, pin: pin(box.content)})
    assert result["tensor"] is batch["tensor"]
    assert result["chunk"].pins == 0
    assert result["box"] == 1


def test_handlers_run_on_the_iterating_thread(pretend_accelerator):
    handlers = {torch.Tensor: lambda tensor, pin: threading.get_ident()}
    for batch in cellpipes.open(counts()).batch(10).densify().pin(handlers):
        assert batch["X"] == threading.get_ident()
    assert not pretend_accelerator.allocated


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dense", "dtype"), [(False, torch.float32), (False, torch.bfloat16), (True, torch.float16)]
)
def test_densify_fills_pinned_memory_with_no_second_copy(pretend_accelerator, workers, dense, dtype):
    with cellpipes.open(counts(dense)).batch(10).densify(dtype=dtype).pin().loader(workers) as loader:
        batches = list(loader)
    assert torch.equal(
        torch.cat([batch["X"] for batch in batches]), torch.from_numpy(counts(True).X).to(dtype)
    )
    assert all(pretend_accelerator.is_pinned(tensor) for batch in batches for tensor in batch.values())
    # Only what has crossed from a worker is copied, and that is the labels.
    assert [tensor.dtype for tensor in pretend_accelerator.copied] == [torch.int64] * (4 if workers else 0)
    assert pretend_accelerator.indices == {3}


def test_a_dense_matrix_is_read_straight_into_pinned_memory(pretend_accelerator):
    [batch] = cellpipes.open(counts(dense=True)).batch(40).densify().pin()
    np.testing.assert_array_equal(batch["X"], counts(dense=True).X)
    large = [tensor for tensor in pretend_accelerator.allocated if tensor.nbytes >= batch["X"].nbytes]
    assert [batch["X"].data_ptr()] == [tensor.data_ptr() for tensor in large]
    assert not pretend_accelerator.copied


@pytest.mark.parametrize("place", ["memory", "file", "cache"])
@pytest.mark.parametrize(
    "build", [lambda pipe: pipe, lambda pipe: pipe.log1p("X", out="Y").select("Y", [4, 2]).tokenize("X", 3)]
)
def test_sparse_batches_are_built_in_pinned_memory(pretend_accelerator, tmp_path, place, build):
    counts().write_h5ad(tmp_path / "counts.h5ad")
    cells = cellpipes.open(counts() if place == "memory" else tmp_path / "counts.h5ad")
    batches = list(build((cells.cache() if place == "cache" else cells).batch(1)).pin().loader(threads=1))
    np.testing.assert_array_equal(torch.cat([batch["X"].to_dense() for batch in batches]), counts(True).X)
    for value in (value for batch in batches for value in batch.values()):
        parts = (value.indptr, value.indices, value.data) if isinstance(value, cellpipes.CSR) else (value,)
        assert all(map(pretend_accelerator.is_pinned, parts))
    assert not pretend_accelerator.copied


class Forgetful(dict):
    def pin_memory(self):
        self.clear()

    def to(self, device):
        self.clear()


def forgetful_function(*arguments):
    pass


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda pipe: pipe.map(forgetful_function), "map function forgetful_function"),
        (lambda pipe: pipe.pin({cellpipes.CSR: forgetful_function}), "pin handler forgetful_function"),
        (lambda pipe: pipe.map(Forgetful).pin(), "Forgetful.pin_memory"),
        (lambda pipe: pipe.map(lambda batch: [Forgetful(batch)]).to("cpu"), "Forgetful.to"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_that_returns_none_is_named(pretend_accelerator, build, name, workers):
    with pytest.raises(TypeError, match=f"{name} .* returned None"):
        list(build(cellpipes.open(counts()).batch(10)).loader(workers))


def test_in_torch_workers_pin_is_left_to_the_dataloader(pretend_accelerator):
    pipe = cellpipes.open(counts()).batch(10).densify().pin()
    pipe = pipe.map(lambda batch: cellpipes.Batch(batch, pinned=pretend_accelerator.is_pinned(batch["X"])))
    batches = list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork"))
    assert [batch["pinned"] for batch in batches] == [False] * 4
    result = torch.utils.data._utils.pin_memory.pin_memory(batches[0])
    assert isinstance(result, cellpipes.Batch)
    assert pretend_accelerator.is_pinned(result["X"])


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda pipe: pipe.to("cpu"), r"batch\.to\(device\)"),
        (lambda pipe: pipe.pin({Box: max}), "pin_memory=True"),
    ],
)
def test_in_torch_workers_to_and_handlers_raise_with_the_fix(build, fix):
    loader = DataLoader(build(cellpipes.open(counts()).batch(10)), batch_size=None, num_workers=1)
    with pytest.raises(RuntimeError, match=fix):
        list(loader)
