"""`Batches.write` leaves a whole file or none, and harms no other."""

import os
import signal
from pathlib import Path

import anndata
import numpy as np
import pytest
import zarr

import cellpipes
from cellpipes._write import destination
from tests.api.test_write import counts

pytestmark = pytest.mark.filterwarnings("ignore:.*autosharding", "ignore:Consolidated metadata")
NAMES = ["out.h5ad", "out.zarr"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts().write_h5ad("in.h5ad")


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def read(name):
    return anndata.read_zarr(name) if name.endswith(".zarr") else anndata.read_h5ad(name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("can_swap", [True, False])
def test_an_existing_file_is_replaced_only_on_request_and_on_success(name, can_swap, monkeypatch):
    if not can_swap:
        monkeypatch.setattr(destination, "_RENAME_EXCHANGE", 1 << 20)  # An invalid flag, as it is on NFS.
    pipe = cellpipes.open("in.h5ad").batch(8)
    pipe.write(name)
    before = contents()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pipe.write(name)
    with pytest.raises(ZeroDivisionError):
        pipe.map(lambda batch: batch if batch["index"][0] < 50 else 1 / 0).write(name, overwrite=True)
    assert contents() == before
    pipe.select("X", ["b"]).write(name, overwrite=True)
    assert read(name).var_names.tolist() == ["b"]
    assert sorted(os.listdir()) == ["in.h5ad", name]


def assert_refused(pipe, name, message):
    before = contents()
    with pytest.raises((ValueError, OSError), match=message):
        pipe.write(name, X=next(iter(pipe.var)), overwrite=True)
    assert contents() == before


def test_a_source_is_never_replaced_by_any_spelling(tmp_path):
    os.symlink("in.h5ad", "soft.h5ad")
    os.link("in.h5ad", "hard.h5ad")
    os.symlink(".", "here")
    pipe = cellpipes.open("in.h5ad").batch()
    for name in ("./in.h5ad", "soft.h5ad", "hard.h5ad", "here/in.h5ad", f"file://{tmp_path}/in.h5ad"):
        assert_refused(pipe, name, "is a source")
    assert_refused(pipe, Path("..", tmp_path.name, "in.h5ad"), "is a source")


def test_a_source_is_never_replaced_however_it_was_opened():
    backed = anndata.read_h5ad("in.h5ad", backed="r")
    for data in ("in*.h5ad", [counts(), "in.h5ad"], {"rna": "in.h5ad"}, backed, backed[:9]):
        assert_refused(cellpipes.open(data).cache().batch(), "in.h5ad", "is a source")
    backed.file.close()
    pipe = cellpipes.open(counts()).batch().pair(cellpipes.open("in.h5ad"), on="kind")
    assert_refused(pipe, "in.h5ad", "is a source")
    part = cellpipes.open("in.h5ad", matrices={"rna": "X"}).subset([3, 1]).map_features("rna", str.upper)
    stacked = cellpipes.concat([cellpipes.open({"rna": counts(genes="ABCDEFG")}), part])
    assert_refused(stacked.mask("rna", [0]).batch(), "in.h5ad", "is a source")


def test_folders_are_safe():
    counts().write_zarr("in.zarr")
    stored = anndata.AnnData(anndata.io.sparse_dataset(zarr.open_group("in.zarr", mode="r")["X"]))
    for data in ("in.zarr", stored):
        assert_refused(cellpipes.open(data).batch(), "in.zarr/", "is a source")
    assert_refused(cellpipes.open("in.zarr").batch(), "in.zarr/X/out.h5ad", "inside the source")
    os.rename("in.h5ad", "in.zarr/in.h5ad")
    assert_refused(cellpipes.open("in.zarr/in.h5ad").batch(), "in.zarr", "holds the source")
    os.makedirs("notes.zarr/precious")
    assert_refused(cellpipes.open(counts()).batch(), "notes.zarr", "no zarr store")
    assert_refused(cellpipes.open(counts()).batch(), "out.csv", ".h5ad or .h5mu or .zarr")


def test_the_store_of_a_lazy_matrix_is_a_source():
    pytest.importorskip("dask")
    counts().write_zarr("in.zarr")
    lazy = anndata.AnnData(anndata.experimental.read_elem_lazy(zarr.open_group("in.zarr", mode="r")["X"]))
    assert_refused(cellpipes.open(lazy).batch(), "in.zarr", "is a source")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_kill_and_a_full_disk_leave_the_old_file(python, name):
    cellpipes.open("in.h5ad").batch().write(name)
    before = contents()
    start = "import os, resource, torch, cellpipes\ncells = cellpipes.open('in.h5ad')\n"
    end = f".write({name!r}, obsm='z', overwrite=True)"
    model = "lambda b: {'z': torch.rand(len(b['index']), 20_000)}"
    kill = "lambda b: b if b['index'][0] < 50 else os.kill(os.getpid(), 9)"
    assert (
        python.run("-c", f"{start}cells.batch(8).map({kill}).map({model}){end}").returncode == -signal.SIGKILL
    )
    assert contents().items() > before.items()
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))\n"
    done = python.run("-c", f"{start}{limit}cells.batch(8).map({model}){end}")
    assert done.returncode == 1
    assert "File too large" in done.stderr
    assert contents() == before  # What the kill left is cleared too.


RANKS = """
import os, pytest, cellpipes
import torch.distributed as dist
rank = int(os.fork() == 0)
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
cells = cellpipes.open("in.h5ad")
pipe = cells.shuffle().batch(8)
assert pipe.to_anndata().n_obs == 60
pipe.map(lambda batch: (dist.barrier(), batch)[1]).write("together.zarr")
for turn in range(2):
    if rank == turn:
        pipe.write("in_turn.h5ad")
    dist.barrier()
with pytest.raises(FileExistsError):
    pipe.write("in_turn.h5ad")
if rank == 0:
    cells.subset([0]).batch().write("alone.h5ad")
dist.barrier()
if rank == 1:
    with pytest.raises(FileExistsError):
        cells.subset([1]).batch().write("alone.h5ad")
dist.barrier()
if rank == 1:
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_every_rank_or_one_may_write(python, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = python.run("-c", RANKS)
    assert done.returncode == 0, done.stderr
    for name in ("together.zarr", "in_turn.h5ad"):
        assert np.array_equal(read(name).X.toarray(), counts().X.toarray())
    assert read("alone.h5ad").obs_names.tolist() == ["cell0"]
