import gzip
import zipfile

import anndata as ad
import numcodecs
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import cellpipes
from tests.formats.files import (
    assert_reads,
    counts,
    open_object,
    write_zarr,
    zipped,
)

VALUES = counts()


@pytest.mark.parametrize("shards", [None, 2])
def test_missing_chunks_hold_the_fill_value(tmp_path, shards):
    values = np.where(VALUES == 0, np.nan, VALUES)
    values[:30] = np.nan
    path = write_zarr(tmp_path / "x", values, "dense", fill_value=np.nan, shards=shards, config={})
    assert_reads(cellpipes.open(path, missing_chunks="fill"), values)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
@pytest.mark.parametrize(("name", "shuffle"), [("lz4", 0), ("lz4", 1), ("lz4hc", 1), ("lz4", 2), ("zstd", 1)])
@pytest.mark.sweep
def test_parts_of_blosc_chunks_with_many_blocks(tmp_path, name, shuffle, dtype):
    rng = np.random.default_rng(0)
    values = counts((3000, 101), dtype)
    values[1000:2000] = np.abs(rng.integers(0, 256, (1000, 101 * values.itemsize), "u1").view(dtype))
    codec = numcodecs.Blosc(name, 1, shuffle, blocksize=4096)
    cells = cellpipes.open(
        write_zarr(tmp_path / "x", values, "dense", zarr_format=2, compressors=codec, chunks=(2501, 101))
    )
    for start in rng.integers(0, 2300, 10):
        assert_reads(cells, values, np.arange(start, start + rng.integers(1, 700)))
        assert_reads(cells, values, rng.integers(start, 3000, 3))
    assert_reads(cells, values)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_last_zip_entry_wins(tmp_path):
    path = zipped(write_zarr(tmp_path / "old", VALUES, "dense"))
    new = write_zarr(tmp_path / "new", VALUES + 1, "dense")
    with zipfile.ZipFile(path, "a") as archive:
        for file in filter(lambda file: file.is_file(), new.rglob("*")):
            archive.write(file, file.relative_to(new))
    assert_reads(cellpipes.open(path), VALUES + 1)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_zip_of_a_folder(tmp_path, compression):
    ad.AnnData(sp.csr_matrix(VALUES)).write_zarr(tmp_path / "x.zarr")
    cells = cellpipes.open(zipped(tmp_path / "x.zarr", compression, prefix="x.zarr/"))
    assert cells.obs.index.tolist() == [str(i) for i in range(61)]
    assert cells.var["X"].index.tolist() == [str(i) for i in range(37)]
    assert_reads(cells, VALUES)


def test_arrays_in_any_store(tmp_path):
    alone = zarr.create_array(tmp_path / "alone", data=VALUES, chunks=(9, 9))
    with zarr.storage.ZipStore(zipped(write_zarr(tmp_path / "x", VALUES, "dense")), mode="r") as store:
        for array in (alone, zarr.create_array({}, data=VALUES), zarr.open_group(store, mode="r")["X"]):
            assert_reads(open_object(array), VALUES)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_stale_metadata_is_not_trusted(tmp_path, web):
    path = write_zarr(tmp_path / "x", VALUES, "dense")
    stale = zarr.consolidate_metadata(path)["X"]
    zarr.create_array(path / "X", data=VALUES + 1, chunks=(10, 7), overwrite=True)
    for cells in (cellpipes.open(path), cellpipes.open(web.url(path)), open_object(stale)):
        assert_reads(cells, VALUES + 1)


@pytest.mark.parametrize("checksums", [[], [zarr.codecs.Crc32cCodec()]], ids=["plain", "checksum inside"])
def test_a_gzip_chunk_may_have_several_members(tmp_path, checksums):
    path = write_zarr(tmp_path / "x", VALUES, "dense", compressors=[*checksums, zarr.codecs.GzipCodec()])
    for chunk in path.glob("X/c/*/*"):
        plain = gzip.decompress(chunk.read_bytes())
        chunk.write_bytes(gzip.compress(plain[:-4]) + gzip.compress(plain[-4:]))
    np.testing.assert_array_equal(zarr.open_array(path / "X")[:], VALUES)
    assert_reads(cellpipes.open(path), VALUES)
    chunk.write_bytes(chunk.read_bytes() + gzip.compress(b"more"))
    with pytest.raises(ValueError, match="corrupt"):
        cellpipes.open(path).fetch(range(len(VALUES)))
