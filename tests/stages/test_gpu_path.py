"""Batches that are made on a device. With no GPU, the CPU stands in, and Triton interprets or compiles."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import anndata
import numpy as np
import pytest
import scipy.sparse
import torch

import cellpipes
from cellpipes._compile import transfer
from cellpipes._packed.rows import Shipment
from cellpipes._rowpass import triton_pass
from cellpipes._values import streams
from tests.cache.samples import ALL_TYPES, any_values, assert_same_bits

COUNTS = scipy.sparse.random(
    600, 3000, 0.05, "csr", "f4", random_state=0, data_rvs=lambda n: np.arange(n) % 9 + 1
)


def cells(matrix=COUNTS):
    return cellpipes.open(anndata.AnnData(matrix, obs={"age": np.arange(matrix.shape[0])}), obs=["age"])


def prepared(pipe):
    return pipe.normalize("X").log1p("X").select("X", np.arange(0, 3000, 7)[::-1])


@pytest.mark.parametrize("dtype", ALL_TYPES)
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.sweep
def test_every_type_arrives_with_its_own_bits(packed_device, dtype, dense):
    matrix = any_values(dtype, n_rows=4)
    if dtype == "uint64":
        matrix.data >>= 1
    source = cells(matrix.toarray() if dense else matrix)
    [expected] = source.batch()
    for pipe in (source.batch().to(packed_device), source.cache(device=packed_device).batch()):
        [batch] = pipe
        assert_same_bits(batch.to("cpu")["X"], expected["X"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_round_as_torch_rounds(packed_device, dtype):
    matrix = any_values("float32", n_rows=4)
    matrix.data[np.isfinite(matrix.data) & (np.abs(matrix.data) > 32_000)] = 32_000
    matrix.data[:4] = 257, 259, 2049, 2051  # Ties.
    [batch] = cells(matrix).batch().to(packed_device).densify(dtype=dtype)
    expected = torch.from_numpy(matrix.toarray()).to(dtype)
    torch.testing.assert_close(batch["X"].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("values", ["counts", "fractions"])
def test_a_job_is_read_in_slices_and_crosses_in_one_copy(
    packed_device, monkeypatch, tmp_path, values, compression
):
    matrix = COUNTS[:48] * np.float32(1 if values == "counts" else 1 / 16)
    anndata.AnnData(matrix).write_h5ad(tmp_path / "cells.h5ad", compression=compression)
    monkeypatch.setattr(transfer, "_PACK_SLICE_BYTES", 1300)
    sizes, arrange = [], Shipment.arrange
    monkeypatch.setattr(Shipment, "arrange", lambda *given: sizes.append(len(given[1])) or arrange(*given))
    pipe = cellpipes.open(tmp_path / "cells.h5ad").batch(4).pin().to(packed_device).densify()
    batches = list(pipe.loader(threads=1))
    np.testing.assert_array_equal(torch.cat([batch["X"] for batch in batches]).cpu(), matrix.toarray())
    n_jobs = 6 if compression else 4
    assert sum(sizes[:n_jobs]) / matrix.nnz == pytest.approx(2.3 if values == "counts" else 6.3, abs=0.2)
    # Whoever keeps the labels must not keep the rows too.
    assert batches[0]["index"].untyped_storage().nbytes() <= 3 * 4 * 8


def test_read_ahead_is_budgeted_by_what_the_host_holds():
    wide = scipy.sparse.random(4096, 1_000_000, 1e-5, "csr", "f4", random_state=np.random.default_rng(0))
    for pipe in (cells(wide).batch(4096), cells(wide).batch(4096).map(dict)):
        with pipe.pin().to("cuda").densify().loader() as loader:
            engine = loader.datapipe.graph.last_node.engine
        assert engine.compiled.job_bytes < 4096 * 1_000_000 * 4 / 1000


def test_a_device_cache_is_shared_narrowed_and_fetched_from(packed_device):
    whole = cells(COUNTS[:30]).subset(np.arange(3, 30)).cache(device=packed_device)
    part, genes = whole.subset([9, 2, 2]), [2900, 5, 17]
    assert part.fetch([1, 0])["X"].device.type == packed_device
    np.testing.assert_array_equal(part.fetch([1, 0])["X"].to_dense().cpu(), COUNTS[[5, 12]].toarray())
    for source in (part.select("X", genes), part.cache().select("X", genes)):
        with source.batch().densify().loader(workers=2) as loader:
            [batch] = loader
        assert batch["age"].tolist() == [12, 5, 5]
        np.testing.assert_array_equal(batch["X"].cpu(), COUNTS[[12, 5, 5]][:, genes].toarray())
    with pytest.raises(RuntimeError, match="cannot be read in a worker"):
        list(torch.utils.data.DataLoader(whole.batch(), batch_size=None, num_workers=1))


def test_uint64_that_no_device_type_holds_is_refused_by_a_cache(packed_device):
    source = cells(np.array([[2**63 + 2048]], np.uint64))
    assert next(iter(source.batch().to(packed_device)))["X"].tolist() == [[2.0**63 + 2048]]
    with pytest.raises(OverflowError, match=str(2**63 + 2048)):
        source.cache(device=packed_device)


@pytest.mark.parametrize("fault", ["wrong values", "no compiler"])
def test_a_kernel_that_fails_its_check_gives_way_to_torch(packed_device, monkeypatch, fault):
    def broken_kernel(row_pass, stored, device):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler")
        return lambda rows, numbers: triton_pass.unpack(rows, row_pass.width, stored).to_dense() * 1.001

    monkeypatch.setattr(triton_pass, "runs_triton", lambda device: True)
    monkeypatch.setattr(triton_pass, "dense_kernel", broken_kernel)
    with pytest.warns(UserWarning, match="other values" if fault == "wrong values" else "C compiler") as seen:
        batches = list(cells().batch(100).to(packed_device).densify())
    assert len([each for each in seen if "Triton" in str(each.message)]) == 1
    np.testing.assert_array_equal(torch.cat([batch["X"] for batch in batches]).cpu(), COUNTS.toarray())


@pytest.mark.parametrize("dense", [False, True])
def test_no_stage_asks_a_device_for_a_value(dense):
    """A tensor on the meta device has no values, so any step that would wait for one raises."""
    for pipe in (cells().batch(600).to("meta"), cells().cache(device="meta").batch(600)):
        pipe = prepared(pipe.densify() if dense else pipe).normalize("X").select("X", [3, 1]).binarize("X")
        [batch] = pipe.tokenize("X", 5).densify()
        assert (batch["X"].shape, batch["X_tokens"].shape, batch["X"].is_meta) == ((600, 2), (600, 5), True)


def test_moving_a_selected_matrix_asks_for_no_value():
    pipe = cells().cache(device="meta").batch(64).select("X", [3, 1])
    for batch in (next(iter(pipe)).to("meta"), next(iter(pipe.tokenize("X", 2).pin().to("meta")))):
        assert batch["X"].to_dense().shape == (64, 2)


def test_a_batch_with_labels_of_several_types_can_be_saved(packed_device, tmp_path):
    source = cells(COUNTS[:8]).assign(size=np.arange(8) / 2, odd=np.arange(8) % 2 == 1)
    torch.save(dict(next(iter(source.batch(4).to(packed_device).densify()))), tmp_path / "batch.pt")
    loaded = torch.load(tmp_path / "batch.pt")
    assert (loaded["size"].tolist(), loaded["odd"].tolist()) == ([0, 0.5, 1, 1.5], [False, True] * 2)


def test_each_stream_that_receives_a_copy_waits_for_it_once(monkeypatch):
    """The streams are torch's own, which compare in unusual ways, with the calls to CUDA recorded."""
    waits = []

    class Stream(torch.Stream):
        def record_event(self):
            return "copied"

        def wait_event(self, event):
            waits.append((self.stream_id, event))

    side, first, second = (Stream(stream_id=number, device_index=0, device_type=1) for number in (1, 2, 3))
    monkeypatch.setattr(streams, "_side_stream", lambda device: side)
    monkeypatch.setattr(streams, "_backlog", lambda device: streams._Backlog())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    upload = streams.Upload(torch.device("cuda", 0), lambda: "rows")
    for current in (first, first, second):
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device, current=current: current)
        assert upload.receive(lambda value: ()) == "rows"
        assert upload.is_shared == (current is second)
    assert waits == [(2, "copied"), (3, "copied")]


def test_only_the_iterating_thread_calls_a_device_that_is_not_cuda(monkeypatch):
    """Metal aborts if two threads call it at once."""
    threads, arrange = set(), Shipment.arrange
    monkeypatch.setattr(
        Shipment, "arrange", lambda *given: threads.add(threading.get_ident()) or arrange(*given)
    )
    assert len(list(cells().cache(device="meta").batch(8).densify().loader(threads=2))) == 75
    assert threads == {threading.get_ident()}


def test_batch_to_does_not_wait_for_pinned_tensors(pretend_accelerator, monkeypatch):
    """Lightning calls it with no options."""
    [batch] = cells().batch(600).pin()
    batch["unpinned"] = torch.ones(2)
    calls = []
    monkeypatch.setattr(
        torch.Tensor, "to", lambda tensor, device, non_blocking: calls.append(non_blocking) or tensor
    )
    batch.to("cuda")
    assert calls == [True] * 5 + [False]
    batch.to("cuda", non_blocking=False), batch.to("cpu")
    assert calls[6:] == [False] * 12


COMPILE = """
import json
import numpy as np, torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from cellpipes._packed import triton_decoder
from cellpipes._rowpass import instructions, triton_kernels
from cellpipes._rowpass.triton_pass import dense_constants
from cellpipes._rowpass.operations import *
from cellpipes._rowpass.plan import plan_pass

def source(kernel, types, constants):
    names = kernel.arg_names
    kinds = [*(kind or "constexpr" for kind in types), *["constexpr"] * len(constants)]
    values = {name: None for name, kind in zip(names, types) if kind is None}
    values |= dict(zip(names[len(types):], constants))
    return ASTSource(kernel, dict(zip(names, kinds, strict=True)), values)

def dense(out, stored, *operations):
    row_pass = plan_pass(operations, 9, np.dtype(stored), False)
    given, weights, measured = ("*fp64", out, "*u8") if row_pass.reads_tables else [None] * 3
    types = ["*u8", "*i64", "i32", out, given, "*i32", "*fp64", weights, measured, "i32", "i32"]
    return source(triton_kernels.decode_dense, types, dense_constants(row_pass, np.dtype(stored)))

ones, per_cell = PerFeature(np.ones(9)), object()
with_tables = (
    Normalize(1e4, per_cell), Multiply(ones, ""), DivideByGeometricMean(per_cell, None, ""),
    Standardize(ones, ones, 10.0, PerFeature(np.ones((2, 9), bool)), per_cell, ""),
)
elementwise = [Elementwise(code, "") for code, kind in enumerate(instructions.KINDS) if kind.formula]
prepare = Normalize(1e4), Elementwise(instructions.LOG1P, ""), Select(np.arange(3), 9, "select")
sources = [
    dense("*fp32", "float32", Densify(torch.float32)),
    dense("*bf16", "float32", *prepare, Densify(torch.bfloat16)),
    dense("*fp16", "int64", *elementwise, *prepare, Normalize(1.0), Densify(torch.float16)),
    dense("*fp32", "float32", *with_tables, prepare[2]),
    source(
        triton_decoder.decode_sparse,
        ["*u8", "*i64", "i32", "*i64", "*i32", "*fp32"],
        [triton.language.float32],
    ),
]
built = [
    triton.compile(each, target=GPUTarget("cuda", card, 32), options={"num_warps": triton_decoder.WARPS})
    for card in (75, 80, 90) for each in sources
]
print(json.dumps([[each.metadata.target.arch, each.asm["cubin"][:4].hex()] for each in built]))
"""


@pytest.mark.slow
def test_the_kernels_compile_for_three_generations_of_cards(tmp_path):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[card, b"\x7fELF".hex()] for card in (75, 80, 90) for _ in range(5)]


def on_gpu(place):
    return (
        cells().cache(device="cuda") if place == "device" else cells().cache() if place == "host" else cells()
    )


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["source", "host", "device"])
@pytest.mark.parametrize(
    "build",
    [
        lambda pipe: prepared(pipe).densify(),
        lambda pipe: prepared(pipe).tokenize("X", 9),
        lambda pipe: prepared(pipe).densify(dtype=torch.float16),
        lambda pipe: pipe.map(dict).select("X", [3, 1]).binarize("X").densify().tokenize("X", 9),
    ],
)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_no_stage_synchronises(place, build):
    with build(on_gpu(place).shuffle(0).batch(64).pin().to("cuda")).loader() as loader:
        list(loader)  # The first batch checks the kernel, and copies its tables.
        try:
            torch.cuda.set_sync_debug_mode("error")
            assert len(list(loader)) == 10
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["source", "host", "device"])
def test_batches_stay_right_on_lagging_streams_of_the_users(place):
    seen, streams = torch.zeros(COUNTS.shape, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    with on_gpu(place).shuffle(0).batch(8).to("cuda").densify().loader(threads=2) as loader:
        for _ in range(3):
            torch.cuda.synchronize()
            batches = iter(loader)
            for step in range(len(loader)):
                with torch.cuda.stream(streams[step % 3]):
                    torch.cuda._sleep(3_000_000)
                    batch = next(batches)
                    seen[batch["index"]] += batch["X"]
    torch.cuda.synchronize()
    np.testing.assert_array_equal(seen.cpu(), 3 * COUNTS.toarray())


def require_a_real_card():
    if not torch._C._cuda_getDeviceCount():
        pytest.skip("needs the streams and the allocator of a real GPU")


@pytest.mark.cuda
@pytest.mark.parametrize("packed", [True, False])
def test_memory_is_bounded_while_the_host_runs_ahead(monkeypatch, packed):
    require_a_real_card()
    monkeypatch.setattr(streams, "_MOST_BYTES_AHEAD", 4 << 20)
    monkeypatch.setattr(transfer, "_LAUNCH_BYTES", 16 << 20)
    pipe = cells().cache().sample(600_000 if packed else 30_000, seed=0).batch(250)
    pipe = pipe.to("cuda").densify() if packed else pipe.densify().pin().to("cuda")
    with pipe.loader(threads=2) as loader:
        next(iter(loader))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        torch.cuda._sleep(4_000_000_000)  # Long enough for the host to queue all that it may.
        assert sum(len(batch["index"]) for batch in loader) >= 30_000
        assert torch.cuda.max_memory_reserved() - before < 70 << 20


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["source", "host", "device"])
def test_reading_ahead_does_not_break_a_graph_capture(monkeypatch, place):
    require_a_real_card()
    capturing, done, arrange = threading.Event(), threading.Semaphore(0), Shipment.arrange

    def arrange_during_the_capture(*given):
        if threading.current_thread() in holding:
            assert capturing.wait(60)
            torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True)  # Neither size is cached.
            torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
            done.release()
        return arrange(*given)

    holding = set()
    monkeypatch.setattr(Shipment, "arrange", arrange_during_the_capture)
    total, graph = torch.zeros(3000, device="cuda"), torch.cuda.CUDAGraph()
    with on_gpu(place).batch(1).to("cuda").densify().loader(threads=1) as loader:
        batches = iter(loader)
        static = next(batches)["X"]
        time.sleep(0.5)  # The jobs that have started finish.
        holding.update(thread for thread in threading.enumerate() if thread.name == "cellpipes")
        job = 128 if place == "device" else 32
        early = [next(batches)["X"] for _ in range(job + 8)]  # Taking the next job starts another.
        with torch.cuda.graph(graph):
            capturing.set()
            assert done.acquire(timeout=60)
            total += static[0]
        holding.clear()
        graph.replay()
        for matrix in [*early, *(batch["X"] for batch in batches)]:
            static.copy_(matrix)
            graph.replay()
    np.testing.assert_array_equal(total.cpu(), COUNTS.toarray().sum(axis=0))


@pytest.mark.cuda
def test_random_numbers_on_the_gpu_follow_the_seed_and_resume():
    pipe = cells().shuffle(0).batch(100).to("cuda").map(lambda batch: torch.rand(3, device="cuda"))
    torch.cuda.manual_seed(5)
    state = torch.cuda.get_rng_state()
    whole = torch.stack(list(pipe.loader()))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert len(whole.unique()) == whole.numel()
    torch.cuda.manual_seed(6)
    with pipe.loader() as first, pipe.loader() as second:
        start = next(iter(first))
        second.load_state_dict(first.state_dict())
        assert torch.equal(torch.stack([start, *second]), whole)


@pytest.mark.cuda
def test_rows_that_do_not_fit_the_gpu_name_their_size_and_the_choices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.raises(MemoryError, match=r"need about 18\d KB.*\.cache\(\)"):
        cells().cache(device="cuda")
