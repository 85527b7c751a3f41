"""The chunks of a remote HDF5 dataset are found as they are needed, in each kind of index."""

import pickle

import h5py
import numpy as np
import pytest

import cellpipes
from cellpipes._formats.containers.hdf5.index import ChunkIndex
from tests.formats.files import assert_reads, counts, read_dense, write_hdf5

LATEST = {"libver": "latest"}
GZIP = {"compression": "gzip"}
# Options of the file and of its datasets.
INDEXES = {
    "b-tree": ({}, {}),
    "b-tree, gzip, user block": ({"userblock_size": 512}, GZIP | {"maxshape": (None,)}),
    "b-tree, new header": ({"libver": ("v108", "v108")}, {"track_order": True, "track_times": True}),
    "fixed array": (LATEST, {}),
    "fixed array, gzip": (LATEST | {"userblock_size": 512}, GZIP),
    "extensible array": (LATEST, {"maxshape": (None,)}),
    "extensible array, gzip": (LATEST, GZIP | {"maxshape": (None,)}),
}


@pytest.fixture
def no_listing(monkeypatch):
    """Fail if a long index is read whole or left to h5py, either of which would give right values too."""

    def few_only(index, file):
        assert index.root.stop <= 64
        return read_whole(index, file)

    read_whole = ChunkIndex.read_whole
    monkeypatch.setattr(ChunkIndex, "read_whole", few_only)
    monkeypatch.delattr("cellpipes._formats.containers.hdf5.file.LibraryArray")


@pytest.mark.usefixtures("no_listing")
@pytest.mark.parametrize("kind", INDEXES)
def test_each_kind_of_index(tmp_path, web, kind):
    values = counts((200, 100))
    file_options, options = INDEXES[kind]
    # Chunks of one value give a B-tree of three levels, and arrays with pages or secondary blocks.
    path = write_hdf5(tmp_path / "x", values, chunks=(1,), file_options=file_options, **options)
    cells = cellpipes.open(web.url(path))
    assert_reads(cells, values, [150, 3, 77])
    assert_reads(pickle.loads(pickle.dumps(cells)), values)


@pytest.mark.usefixtures("no_listing")
@pytest.mark.parametrize(
    "options", [{}, GZIP, {"maxshape": (None, 1100)}, {"maxshape": (None, None)}], ids=str
)
@pytest.mark.parametrize("file_options", [{}, LATEST], ids=str)
def test_dense_with_unwritten_chunks_after_shrinking(tmp_path, web, file_options, options):
    values = counts((300, 1100))
    path = write_hdf5(tmp_path / "x", values[:201], "dense", file_options=file_options)
    with h5py.File(path, "r+", **file_options) as file:
        attributes = dict(file.pop("X").attrs)
        dense = file.create_dataset("X", (300, 1100), "f4", chunks=(2, 512), fillvalue=7, **options)
        dense.attrs.update(attributes)
        for row in np.random.default_rng(0).permutation(300)[:120]:
            dense[row, 500:] = values[row, 500:]
        dense.resize(201, axis=0)
        expected = dense[:]
    assert_reads(cellpipes.open(web.url(path), missing_chunks="fill"), expected)


@pytest.mark.usefixtures("no_listing")
def test_the_pages_of_a_long_extensible_array(tmp_path, web):
    values = np.zeros((400_000, 1), "f4")
    rows = [0, 5, 300, 131_100, 133_000, 200_000, 262_200, 399_999]
    values[rows, 0] = range(1, 9)
    with h5py.File(tmp_path / "x", "w", **LATEST) as file:
        file.create_dataset("obs", (len(values),), [("index", "S1")])
        file.create_dataset("var", (1,), [("index", "S1")])
        dense = file.create_dataset("X", values.shape, "f4", chunks=(1, 1), maxshape=(None, 1))
        for row in rows:
            dense[row] = values[row]
    cells = cellpipes.open(web.url(tmp_path / "x"), missing_chunks="fill")
    assert_reads(cells, values, [*rows, 1, 132_500, 150_000, 300_000])


def test_requests_to_open_do_not_grow_with_the_file(tmp_path, web):
    requests = []
    for n_cells in (100, 1600):
        values = np.ones((n_cells, 4096), "f4")
        path = write_hdf5(tmp_path / f"{n_cells}", values, "dense", chunks=(1, 1024))
        web.requests.clear()
        cells = cellpipes.open(web.url(path))
        requests.append(len(web.requests))
    assert requests[1] <= requests[0] + 8 < 50  # The larger index has over 100 blocks, far apart.

    # Reading in order takes one round of requests for 16 of them, and none for most batches.
    extra = []
    for first in range(0, 800, 16):
        web.requests.clear()
        assert_reads(cells, values, range(first, first + 16))
        extra.append(len(web.requests) > 1)
    assert sum(extra) <= 5


@pytest.mark.usefixtures("loopback_only")
def test_the_first_shuffled_batch_fetches_only_its_window(tmp_path, web):
    values = np.arange(1, 2048 * 512 + 1, dtype="f4").reshape(2048, 512)
    # Each array's index has one root and 36 leaves, which lie too far apart to be fetched together.
    path = write_hdf5(tmp_path / "x", values, chunks=(512,))
    n_blocks, block = 4, 8
    cells = cellpipes.open(web.url(path)).subset(slice(1024))  # Leaves follow, which could be read ahead.
    pipe = cells.shuffle(seed=0, block=block, window=n_blocks * block).batch(1)
    web.requests.clear()
    web.bytes_sent = 0
    with pipe.densify().loader(threads=1) as loader:
        batch = next(iter(loader))
        n_requests, n_bytes = len(web.requests), web.bytes_sent
    np.testing.assert_array_equal(batch["X"], values[batch["index"].numpy()])
    # In each of two arrays, a block takes a request for its values and about one for the index.
    assert n_requests <= 5 * n_blocks
    assert n_bytes < 1.5 * n_blocks * block * 512 * 8


def write_with_gap(path, gap):
    values = np.ones((100, 100), "f4")
    write_hdf5(path, values, chunks=(2,))
    with h5py.File(path, "r+") as file:
        del file["X/data"]
        data = file.create_dataset("X/data", (10_000,), "f4", chunks=(2,))
        data[: gap.start] = data[gap.stop :] = 1
    values.reshape(-1)[gap] = 0
    return values


def test_a_gap_raises_when_it_is_found(tmp_path, web):
    values = write_with_gap(tmp_path / "middle", slice(5000, 5010))
    cells = cellpipes.open(web.url(tmp_path / "middle"))
    with pytest.raises(OSError, match="X/data was never written"):
        assert_reads(cells, values)
    assert_reads(cellpipes.open(web.url(tmp_path / "middle"), missing_chunks="fill"), values)
    write_with_gap(tmp_path / "end", slice(9000, 10_000))
    with pytest.raises(OSError, match="X/data was never written"):
        cellpipes.open(web.url(tmp_path / "end"))


@pytest.mark.parametrize(
    ("file_options", "signature", "offset"),
    [
        ({}, b"TREE\x01\x00", 0),
        ({}, b"TREE\x01\x00", 24 + 9),
        ({}, b"TREE\x01\x00", 24 + 31),
        (LATEST, b"EADB", 30),
    ],
)
def test_a_damaged_block_raises_when_it_is_needed(tmp_path, web, file_options, signature, offset):
    path = write_hdf5(
        tmp_path / "x", counts((100, 100)), chunks=(2,), maxshape=(None,), file_options=file_options
    )
    content = bytearray(path.read_bytes())
    blocks = [at for at in range(len(content)) if content.startswith(signature, at)]
    content[blocks[len(blocks) // 4] + offset] ^= 0x40
    path.write_bytes(content)
    cells = cellpipes.open(web.url(path))
    with pytest.raises(ValueError, match=r"index of chunks of .*/x:X/\w+ is corrupt"):
        read_dense(cells)
