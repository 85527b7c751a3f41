"""The folders that vendors' pipelines write open as their matrix, and a SpatialData store as its table."""

import tarfile

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import zarr

import cellpipes
from tests.catalog.samples import TENX_COUNTS, assert_holds, make, quietly, read, write_mtx, write_tenx_h5


def write_files(folder, *paths):
    """Give each raw matrix one gene, and each other one all features."""
    for path in map(folder.joinpath, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".h5":
            write_tenx_h5(path, [0] if "raw" in path.name or "tf" in path.name else range(6))
        elif path.suffix:
            path.write_text("Something else")
        else:
            write_mtx(path, zipped=True)
    return folder


@pytest.mark.parametrize(
    "paths",
    [
        ["filtered_feature_bc_matrix.h5", "filtered_feature_bc_matrix", "raw_feature_bc_matrix.h5"],
        ["filtered_feature_bc_matrix", "raw_feature_bc_matrix.h5"],
        ["filtered_peak_bc_matrix.h5", "filtered_tf_bc_matrix.h5", "raw_peak_bc_matrix.h5"],
        ["cell_feature_matrix.h5", "cell_feature_matrix.zarr.zip", "cells.parquet"],
        ["outs/count/filtered_feature_bc_matrix.h5"],
        ["per_sample_outs/a/count/sample_filtered_feature_bc_matrix.h5", "per_sample_outs/notes.txt"],
        ["pbmc_3k_filtered_feature_bc_matrix.h5", "._pbmc_3k_filtered_feature_bc_matrix.h5"],
    ],
)
def test_a_folder_opens_as_its_filtered_matrix(tmp_path, paths):
    cells = cellpipes.open(write_files(tmp_path, *paths), source="sample")
    np.testing.assert_array_equal(read(cells, "rna"), TENX_COUNTS[:, [0, 2, 5]])
    assert list(cells.categories["sample"]) == [str(tmp_path)]


def test_the_error_lists_the_bin_sizes_of_visium_hd(tmp_path):
    bins = [f"binned_outputs/square_{size}um/filtered_feature_bc_matrix.h5" for size in ("002", "008")]
    write_files(tmp_path, *bins, "segmented_outputs/filtered_feature_cell_matrix.h5")
    with pytest.raises(ValueError, match=r"several matrices: .*square_002um.*square_008um.*segmented"):
        cellpipes.open(tmp_path)
    assert len(cellpipes.open(tmp_path / "binned_outputs/square_008um")) == 4


def test_a_raw_matrix_is_not_taken_unasked(tmp_path):
    with pytest.raises(
        ValueError, match=r"no filtered matrix.*open it by name: '.*raw_feature_bc_matrix\.h5'"
    ) as refusal:
        cellpipes.open(write_files(tmp_path, "outs/raw_feature_bc_matrix.h5"))
    np.testing.assert_array_equal(
        read(cellpipes.open(str(refusal.value).split("'")[1]), "rna"), TENX_COUNTS[:, :1]
    )


def test_a_spatialdata_store_opens_as_its_only_table(tmp_path):
    root, adata = zarr.open_group(tmp_path / "slide.zarr", mode="w", zarr_format=2), make()
    root.create_group("images")
    quietly(ad.io.write_elem, root.create_group("tables"), "cells", adata)
    assert_holds(cellpipes.open(tmp_path / "slide.zarr"), "X", adata)
    quietly(ad.io.write_elem, root["tables"], "nuclei", adata)
    with pytest.raises(ValueError, match=r"several tables: .*tables/cells.*tables/nuclei"):
        cellpipes.open(tmp_path / "slide.zarr")


def test_public_xenium_folder(shared_samples):
    expected = quietly(sc.read_10x_h5, shared_samples / "xenium/cell_feature_matrix.h5")
    assert_holds(cellpipes.open(shared_samples / "xenium", matrices="rna"), "rna", expected)


def test_public_spatialdata_stores(shared_samples, tmp_path):
    with tarfile.open(shared_samples / "spatialdata_blobs.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for store in (tmp_path / "blobs.zarr", tmp_path / "blobs_v3.zarr"):
        assert_holds(cellpipes.open(store), "X", quietly(ad.read_zarr, store / "tables/table"))
