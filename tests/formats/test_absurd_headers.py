"""Tiny files that claim huge shapes are refused before memory or time is spent on them."""

import h5py
import numpy as np
import pytest
import zarr

import cellpipes
from tests.caps import run_within_caps
from tests.formats.files import write_mtx


def hollow(group, name, shape, dtype):
    create = group.create_dataset if isinstance(group, h5py.Group) else group.create_array
    return create(name, shape=shape, dtype=dtype, chunks=tuple(min(size, 1 << 16) for size in shape))


def hollow_anndata(root, shape, encoding):
    for table, length in zip(("obs", "var"), shape, strict=True):
        hollow(root.create_group(table), "_index", (length,), "S8" if isinstance(root, h5py.Group) else str)
    if encoding == "dense":
        hollow(root, "X", shape, "f4")
        return
    group = root.create_group("X")
    group.attrs.update({"encoding-type": f"{encoding}_matrix", "shape": list(shape)})
    for name, length in {"indptr": shape[encoding == "csc"] + 1, "indices": 1, "data": 1}.items():
        hollow(group, name, (length,), "i8")


def write(path, kind, shape):
    container, _, encoding = kind.partition(" ")
    if container == "zarr":
        hollow_anndata(zarr.open_group(path, mode="w"), shape, encoding)
    elif container == "mtx":
        path.mkdir()
        header = f"%%MatrixMarket matrix coordinate integer general\n{shape[1]} {shape[0]} 1\n1 1 1\n"
        write_mtx(path, header.encode(), (3, 3))
    else:
        with h5py.File(path, "w") as file:
            if container == "h5ad":
                hollow_anndata(file, shape, encoding)
            elif container == "h5mu":
                hollow_anndata(file.create_group("mod/rna"), shape, encoding)
            elif container == "loom":
                hollow(file, "matrix", shape[::-1], "f4")
                file.create_group("row_attrs")
            else:
                file["matrix/shape"] = shape[::-1]
                hollow(file, "matrix/barcodes", shape[:1], "S8")
                hollow(file, "matrix/features/name", shape[1:], "S8")
    return path


def assert_refused_within_caps(source, message):
    def refused():
        for missing_chunks in ("error", "fill"):
            with pytest.raises(ValueError, match=message):
                cellpipes.open(source, missing_chunks=missing_chunks)

    run_within_caps(refused, 512 << 20)


@pytest.mark.parametrize("shape", [(2 * 10**9, 3), (3, 2 * 10**9)], ids=["cells", "features"])
@pytest.mark.parametrize(
    "kind", ["h5ad dense", "h5ad csc", "h5mu dense", "zarr dense", "zarr csr", "tenx", "loom", "mtx"]
)
def test_two_billion(tmp_path, kind, shape):
    assert_refused_within_caps(write(tmp_path / "x", kind, shape), "2,?000,?000,?000")


@pytest.mark.parametrize("kind", ["h5ad dense", "zarr dense", "tenx"])
def test_cells_within_the_limit_whose_names_are_not_stored(tmp_path, kind):
    assert_refused_within_caps(write(tmp_path / "x", kind, (2 * 10**8, 3)), "does not store them")


def test_a_parquet_footer_with_two_billion_rows(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    empty = pa.ListArray.from_arrays(np.zeros(10**6 + 1, "i4"), pa.array([], pa.int32()))
    table, footers = pa.table({"genes": empty, "counts": empty}), []
    pq.write_table(table, tmp_path / "part", metadata_collector=footers)
    pq.write_metadata(table.schema, tmp_path / "x.parquet", metadata_collector=footers * 2000)
    source = cellpipes.formats.Parquet(tmp_path / "x.parquet", features="genes", values="counts", var=["A"])
    assert_refused_within_caps(source, "2,000,000,000 cells")
