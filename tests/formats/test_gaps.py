"""Arrays that lack a chunk: what may be lost is refused, and what zarr plainly left out is read."""

import io
import pickle
import shutil

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

import cellpipes
from cellpipes._cli.commands import main
from tests.formats.files import (
    HDF5,
    ZARR,
    assert_reads,
    compressed,
    counts,
    open_object,
    read_dense,
    write_hdf5,
    write_zarr,
    zipped,
)

NAMES_THE_ARGUMENT = '.*missing_chunks="fill"'
VALUES = counts()
LAYOUTS = ["v2-blosc", "v2-lzma", "v3-zstd", "v3-sharded-blosc"]


def chunk_file(path, part, number):
    return next(file for file in (path / "X" / part).rglob(str(number)) if file.is_file())


@pytest.fixture(params=["folder", "zip", "web", "own store"])
def opener(request):
    def in_own_store(path, **options):
        store = zarr.storage.WrapperStore(zarr.storage.LocalStore(path, read_only=True))
        return open_object(zarr.open_group(store, mode="r")["X"], **options)

    return {
        "folder": cellpipes.open,
        "zip": lambda path, **options: cellpipes.open(zipped(path), **options),
        "web": lambda path, **options: cellpipes.open(request.getfixturevalue("web").url(path), **options),
        "own store": in_own_store,
    }[request.param]


@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lost_indices_are_an_error(tmp_path, opener, layout, encoding):
    path = write_zarr(tmp_path / "x", VALUES, encoding, **ZARR[layout])
    chunk_file(path, "indices", 1).unlink()
    with pytest.raises(FileNotFoundError, match=r"X/indices is missing chunk 1.*Copy or download"):
        read_dense(opener(path, missing_chunks="fill"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_that_may_be_lost_or_zero_is_read_only_on_request(tmp_path, opener, layout):
    data = compressed(VALUES)["data"]
    data[:320] = 0
    path = write_zarr(tmp_path / "x", VALUES, replaced={"data": data}, **ZARR[layout])
    with pytest.raises(FileNotFoundError, match="X/data is missing chunk" + NAMES_THE_ARGUMENT):
        read_dense(opener(path))
    found = read_dense(opener(path, missing_chunks="fill"))
    np.testing.assert_array_equal(found, ad.io.read_elem(zarr.open_group(path)["X"]).toarray())


def test_the_start_of_an_indptr(tmp_path, opener):
    path = write_zarr(tmp_path / "x", VALUES)
    chunk_file(path, "indptr", 0).unlink()
    with pytest.raises(FileNotFoundError, match="X/indptr is missing chunk 0"):
        opener(path)


@pytest.mark.parametrize(("indices", "indptr"), [([0, 0, 0, 0], [0, 1, 2, 3, 4]), ([0, 0, 0, 0], [0, 3, 4])])
def test_indices_that_are_truly_the_fill_value(tmp_path, indices, indptr):
    matrix = sp.csr_matrix(([1.0, 2, 3, 4], indices, indptr), (len(indptr) - 1, 5))
    path = write_zarr(
        tmp_path / "x", matrix.toarray(), replaced={"data": matrix.data, "indices": indices, "indptr": indptr}
    )
    with pytest.raises(FileNotFoundError, match="X/indices is missing chunk 0" + NAMES_THE_ARGUMENT):
        cellpipes.open(path)
    assert_reads(cellpipes.open(path, missing_chunks="fill"), matrix.toarray())


@pytest.mark.parametrize(
    "values", [np.ones((200, 1), "f4"), np.zeros((200, 5), "f4")], ids=["narrow", "empty"]
)
def test_chunks_that_can_only_be_the_fill_value_are_read_in_silence(tmp_path, opener, values):
    assert_reads(opener(write_zarr(tmp_path / "x", values)), values)


@pytest.mark.parametrize("options", [{"shards": 3}, {"config": {"write_empty_chunks": True}}], ids=str)
def test_zeros_that_the_store_vouches_for_are_read_in_silence(tmp_path, opener, options):
    data = compressed(VALUES)["data"]
    data[53:106] = 0
    path = write_zarr(tmp_path / "x", VALUES, replaced={"data": data}, **options)
    assert_reads(opener(path), ad.io.read_elem(zarr.open_group(path)["X"]).toarray())


def test_a_server_that_loses_a_chunk_after_opening(tmp_path, web):
    path = write_zarr(tmp_path / "x", VALUES)
    cells = pickle.loads(pickle.dumps(cellpipes.open(web.url(path))))
    assert_reads(cells, VALUES)
    chunk_file(path, "indices", 2).unlink()
    with pytest.raises(FileNotFoundError, match="missing chunk 2"):
        read_dense(cells)


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_interrupted_copy_of_what_anndata_writes(tmp_path, web, is_remote):
    path = tmp_path / "x.zarr"
    ad.AnnData(sp.csr_matrix(counts((600, 900)))).write_zarr(path)

    def epoch():
        return list(cellpipes.open(web.url(path) if is_remote else path).batch(64))

    chunk_file(path, "data", 0).unlink()
    with pytest.raises(FileNotFoundError, match="X/data is missing chunk 0"):
        epoch()
    chunk_file(path, "indices", 0).unlink()
    with pytest.raises(FileNotFoundError, match="X/indices is missing chunk 0"):
        epoch()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lost_chunks_that_leave_dense_cells_empty(tmp_path, opener, layout):
    values = counts() + 1
    path = write_zarr(tmp_path / "x", values, "dense", **ZARR[layout])
    for file in [*path.glob("X/1.*"), *path.glob("X/c/1/*")]:
        file.unlink()
    with pytest.raises(FileNotFoundError, match="X is missing every chunk of the cells" + NAMES_THE_ARGUMENT):
        read_dense(opener(path))
    assert_reads(opener(path, missing_chunks="fill"), zarr.open_array(path / "X")[:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_chunks_of_zeros_beside_stored_ones_are_read(tmp_path, opener, layout):
    values = counts() + 1
    values[:42, :30] = 0
    path = write_zarr(tmp_path / "x", values, "dense", config={}, **ZARR[layout])
    assert not [*path.glob("X/0.0"), *path.glob("X/c/0/0")]
    assert_reads(opener(path), values)


def with_columns(path):
    """Write a store whose columns have four chunks each, unless zarr leaves some out."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(
        {
            "mixed": pd.Categorical(rng.choice(list("abc"), 400)),
            "sorted": pd.Categorical(["a"] * 250 + ["b"] * 150),
            "single": pd.Categorical(["a"] * 400),
            "blank": pd.Categorical([""] * 400),
            "depth": rng.random(400),
            "zeros": np.zeros(400),
            "nullable": pd.array(np.arange(1, 401), "Int64"),
        },
        index=[f"c{i}" for i in range(400)],
    )
    root = zarr.open_group(path, mode="w", zarr_format=2)
    ad.io.write_elem(root, "X", np.ones((400, 2), "f4"))
    ad.io.write_elem(root, "var", pd.DataFrame(index=["g", "h"]))
    ad.io.write_elem(root, "obs", obs, dataset_kwargs={"chunks": (100,)})
    zarr.consolidate_metadata(path)
    return obs


@pytest.mark.parametrize("opener", ["folder", "zip", "web"], indirect=True)
def test_columns_that_zarr_leaves_out_are_read_and_lost_ones_are_not(tmp_path, opener):
    obs = with_columns(path := tmp_path / "x")
    assert not (path / "obs/sorted/codes/1").exists()
    assert not (path / "obs/blank/categories/0").exists()
    pd.testing.assert_frame_equal(opener(path).obs, obs, check_index_type=False, check_categorical=False)
    for lost in ("_index/2", "mixed/codes/1", "mixed/categories/0", "depth/3", "nullable/values/0"):
        if (values := (path / "obs" / lost).with_name("values")).exists():  # Text, as pandas 3 holds it.
            lost = f"{values.relative_to(path / 'obs')}/{lost[-1]}"
        (path / "obs" / lost).rename(tmp_path / "aside")
        with pytest.raises(FileNotFoundError, match=f"is missing chunk {lost[-1]}" + NAMES_THE_ARGUMENT):
            print(opener(path).obs)
        (tmp_path / "aside").rename(path / "obs" / lost)
    (path / "obs/depth/3").unlink()
    assert opener(path, missing_chunks="fill").obs["depth"].tolist() == [*obs["depth"][:300], *[0] * 100]


def test_the_only_chunk_of_a_column_of_several_labels(tmp_path):
    obs = pd.DataFrame({"kind": pd.Categorical(["B", "T"])}, index=["a", "b"])
    ad.AnnData(np.ones((2, 2)), obs).write_zarr(tmp_path / "x")
    next(file for file in (tmp_path / "x/obs/kind/codes").rglob("0") if file.is_file()).unlink()
    with pytest.raises(FileNotFoundError, match="kind/codes is missing chunk 0"):
        cellpipes.open(tmp_path / "x", obs="kind")


def write_half(path, member, **options):
    """Write an array again, as a program that stops halfway would."""
    with h5py.File(path, "r+") as file:
        values, attributes = file[member][:], dict(file[member].attrs)
        del file[member]
        half = file.create_dataset(member, values.shape, values.dtype, **options)
        half.attrs.update(attributes)
        half[: len(values) // 2] = values[: len(values) // 2]


@pytest.fixture(params=["local", "long list", "web", "own file", "own stream"])
def hdf5_opener(request):
    def held(source, **options):
        file = h5py.File(source)
        request.addfinalizer(file.close)
        return open_object(file["X"], VALUES.shape, **options)

    return {
        "local": cellpipes.open,
        "long list": lambda path, **options: cellpipes.open([path] * 33, **options).subset(
            slice(len(VALUES))
        ),
        "web": lambda path, **options: cellpipes.open(request.getfixturevalue("web").url(path), **options),
        "own file": held,
        "own stream": lambda path, **options: held(io.BytesIO(path.read_bytes()), **options),
    }[request.param]


@pytest.mark.parametrize(
    ("encoding", "member", "options"),
    [
        ("csr", "X/data", {}),
        ("csr", "X/data", {"chunks": (5,)}),
        ("csr", "X/data", {"chunks": (53,), **HDF5["bzip2"]}),
        ("csr", "X/indices", {}),
        ("csc", "X/data", {"chunks": (53,)}),
        ("dense", "X", {"chunks": (2, 10), "compression": "gzip"}),
    ],
)
def test_hdf5_whose_writer_stopped_early(tmp_path, hdf5_opener, encoding, member, options):
    write_half(path := write_hdf5(tmp_path / "x", VALUES, encoding), member, **options)
    with pytest.raises(OSError, match="was never written" + NAMES_THE_ARGUMENT):
        read_dense(hdf5_opener(path))
    with h5py.File(path) as file:
        expected = file["X"][:] if encoding == "dense" else ad.io.read_elem(file["X"]).toarray()
    assert_reads(hdf5_opener(path, missing_chunks="fill"), expected)


@pytest.mark.parametrize("n_files", [1, 33])
@pytest.mark.parametrize("member", ["obs/kind/codes", "obs/depth"])
def test_an_hdf5_column_whose_writer_stopped_early(tmp_path, member, n_files):
    obs = pd.DataFrame({"kind": pd.Categorical(["B", "T"] * 4), "depth": 1.0}, index=list("abcdefgh"))
    ad.AnnData(np.ones((8, 2)), obs).write_h5ad(path := tmp_path / "x.h5ad")
    write_half(path, member, chunks=(2,))
    with pytest.raises(OSError, match="was never written"):
        cellpipes.open([path] * n_files, obs=["kind", "depth"])


@pytest.mark.parametrize("layout", ["loom", "Cell Ranger"])
def test_other_hdf5_formats_whose_writer_stopped_early(tmp_path, layout):
    expected = np.ones((8, 4), "f4")
    with h5py.File(path := tmp_path / "x", "w") as file:
        if layout == "loom":
            file["matrix"], file["col_attrs/CellID"] = expected.T, np.arange(8)
            member, chunks, expected[:, 2:] = "matrix", (2, 2), 0
        else:
            for name, values in (compressed(expected) | {"shape": (4, 8)}).items():
                file[f"matrix/{name}"] = values
            file["matrix/barcodes"], file["matrix/features/name"] = (np.arange(n).astype("S") for n in (8, 4))
            member, chunks, expected[4:] = "matrix/data", (4,), 0
    write_half(path, member, chunks=chunks)
    with pytest.raises(OSError, match="was never written"):
        cellpipes.open(path)
    assert_reads(cellpipes.open(path, missing_chunks="fill"), expected)


@pytest.mark.parametrize("fault", ["unmapped", "unwritten"])
def test_a_virtual_dataset_with_a_gap(tmp_path, fault):
    path, rows = write_hdf5(tmp_path / "x", VALUES, "dense"), slice(30 if fault == "unmapped" else None)
    if fault == "unwritten":
        write_half(path, "X", chunks=(2, 10))
    with h5py.File(path, "r+") as file:
        file.move("X", "source")
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[rows] = h5py.VirtualSource(".", "source", VALUES.shape)[rows]
        file.create_virtual_dataset("X", layout)
    with pytest.raises(OSError, match="was never written"):
        cellpipes.open(path)


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_what_read_lazy_hands_to_dask(tmp_path, suffix, is_sparse):
    pytest.importorskip("xarray")
    path, member = tmp_path / f"x.{suffix}", "X/data" if is_sparse else "X"
    getattr(ad.AnnData(sp.csr_matrix(VALUES) if is_sparse else VALUES), f"write_{suffix}")(path)
    assert_reads(cellpipes.open(ad.experimental.read_lazy(path)), VALUES)
    if suffix == "h5ad":
        write_half(path := shutil.copy(path, tmp_path / "half.h5ad"), member, chunks=(5, 37)[: 2 - is_sparse])
    else:
        next(file for file in (path / member).rglob("0*") if file.is_file()).unlink()
    lazy = ad.experimental.read_lazy(path)
    with pytest.raises(OSError, match=NAMES_THE_ARGUMENT):
        cellpipes.open(lazy)
    expected = lazy.X.compute()
    assert_reads(cellpipes.open(lazy, missing_chunks="fill"), expected.toarray() if is_sparse else expected)


@pytest.mark.parametrize(("command", "target"), [("repack", "out.h5ad"), ("cache", "folder")])
def test_the_commands_name_their_flag(tmp_path, capsys, command, target):
    chunk_file(path := write_zarr(tmp_path / "x", VALUES), "data", 1).unlink()
    words = [command, str(path), str(tmp_path / target)]
    assert main(words) == 1
    assert "--missing-chunks fill" in capsys.readouterr().err
    assert not (tmp_path / target).exists()
    assert main([*words, "--missing-chunks", "fill"]) == 0
    if command == "repack":
        expected = ad.io.read_elem(zarr.open_group(path)["X"]).toarray()
        np.testing.assert_array_equal(ad.read_h5ad(tmp_path / target).X.toarray(), expected)


def test_the_other_commands_take_the_flag_too(tmp_path, capsys):
    chunk_file(path := write_zarr(tmp_path / "x", VALUES), "data", 1).unlink()
    for command in ("demo", "bench"):
        assert main([command, str(path)]) == 1
        assert "--missing-chunks fill" in capsys.readouterr().err
    assert main(["inspect", str(path)]) == 0
    assert "X cannot be loaded" in capsys.readouterr().out
    assert main(["inspect", str(path), "--qc", "--missing-chunks", "fill"]) == 0
    shown = capsys.readouterr().out
    assert "QC of X" in shown
    assert 'missing_chunks="fill"' in shown


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize(
    "member", ["layers/counts/data", "raw/X/data", "obsm/dense", "obsm/table/p", "obsp/connectivities/data"]
)
@pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
def test_the_other_elements(tmp_path, suffix, member):
    ones = np.ones((20, 20), "f4")
    adata = ad.AnnData(sp.csr_matrix(ones), layers={"counts": sp.csr_matrix(ones)}, obsm={"dense": ones})
    adata.obsm["table"] = pd.DataFrame({"p": np.arange(1.0, 21)}, index=adata.obs_names)
    adata.obsp["connectivities"], adata.raw = sp.csr_matrix(ones), adata
    getattr(adata, f"write_{suffix}")(path := tmp_path / f"x.{suffix}")
    chunks = (5, 20) if member == "obsm/dense" else (5,)
    if suffix == "h5ad":
        write_half(path, member, chunks=chunks)
    else:
        root = zarr.open_group(path, mode="r+", use_consolidated=False)
        values, attributes = root[member][:], dict(root[member].attrs)
        root.create_array(member, shape=values.shape, dtype=values.dtype, chunks=chunks, overwrite=True)
        root[member].attrs.update(attributes)
        root[member][:10] = values[:10]
        zarr.consolidate_metadata(path)

    def epoch():
        if member.startswith("obsp"):
            return list(cellpipes.open(path).batch(20).neighbors("obsp/connectivities", 2))
        return list(cellpipes.open(path, matrices=member.removesuffix("/data").removesuffix("/p")).batch(20))

    with pytest.raises(OSError, match=NAMES_THE_ARGUMENT):
        epoch()


def test_the_argument_is_checked():
    with pytest.raises(ValueError, match='missing_chunks= must be "error" or "fill"'):
        cellpipes.open(ad.AnnData(VALUES), missing_chunks=True)


def test_blosc_with_a_compressor_that_zarr_lacks(tmp_path):
    settings = write_zarr(tmp_path / "x", VALUES, "dense", **ZARR["v2-blosc"]) / "X/.zarray"
    settings.write_text(settings.read_text().replace('"lz4"', '"snappy"'))
    with pytest.raises(ValueError, match=r"Blosc with snappy.*Write it again"):
        cellpipes.open(tmp_path / "x")
