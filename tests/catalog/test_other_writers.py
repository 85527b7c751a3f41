"""HDF5 files as R, old anndata and Space Ranger write them."""

import json
import runpy
import sys
from unittest import mock

import anndata as ad
import h5py
import hdf5plugin
import numpy as np
import pytest

import cellpipes
from tests.catalog import samples
from tests.catalog.samples import counts, make, quietly, save

TEXT = h5py.string_dtype()
R_MISSING = -(2**31)
# `inspect` reads only the first 50,000 values of a longer column, and does so by another route.
LONG_COLUMN = 50_001


def run_command(*arguments):
    """Return the exit status of `python -m cellpipes`, run in this process."""
    with (
        mock.patch.object(sys, "argv", ["cellpipes", *map(str, arguments)]),
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_module("cellpipes", run_name="__main__")
    return end.value.code


def with_obs(path, members, barcodes="abc"):
    """Write cells whose obs has these members and no tags."""
    with h5py.File(save(make(barcodes), path), "r+") as file:
        del file["obs"].attrs["column-order"]
        file["obs"].update(members)
    return path


def seuratdisk(path, codes, levels):
    return with_obs(path, {"kind": np.array(codes, "i4"), "__categories/kind": np.array(levels, TEXT)})


def batch_labels(cells, key):
    (batch,) = cells.batch(len(cells))
    return [None if code < 0 else cells.categories[key][code] for code in batch[key].tolist()]


def test_seuratdisk_factors_share_one_code_table(tmp_path):
    paths = [
        seuratdisk(tmp_path / "a.h5ad", [0, 1, R_MISSING], ["B", "T"]),
        seuratdisk(tmp_path / "b.h5ad", [1, 2, 1], ["Mono", "NK", "T"]),
        seuratdisk(tmp_path / "from one.h5ad", [2, R_MISSING, 1], ["B", "NK"]),
    ]
    found = batch_labels(cellpipes.open(paths, obs="kind"), "kind")
    assert found == ["B", "T", None, "NK", "T", "NK", "NK", None, "B"]


@pytest.mark.parametrize(
    "members",
    [
        {"kind": np.array([1, 0, R_MISSING], "i4"), "__categories/kind": np.array(["T", "B"], TEXT)},
        {"kind/values": np.array([2, 1, R_MISSING], "i4"), "kind/levels": np.array(["T", "B"], TEXT)},
        {"kind": np.array([2, 1, 0], h5py.enum_dtype({"T": 1, "B": 2}, "u1"))},
    ],
    ids=["SeuratDisk", "h5Seurat", "hdf5r"],
)
def test_factors_of_r_are_labels_in_every_command(tmp_path, capsys, members):
    path = with_obs(tmp_path / "a.h5ad", members)
    assert batch_labels(cellpipes.open(path, obs="kind"), "kind") == ["B", "T", None]
    rows = np.arange(LONG_COLUMN)
    repeated = {name: values[rows % 3] if len(values) == 3 else values for name, values in members.items()}
    assert run_command("inspect", with_obs(tmp_path / "long.h5ad", repeated, rows.astype(str)), "--json") == 0
    assert json.loads(capsys.readouterr().out)["obs"]["kind"]["examples"] == ["T", "B"]
    assert run_command("repack", path, tmp_path / "b.h5ad") == 0
    assert ad.read_h5ad(tmp_path / "b.h5ad").obs["kind"].tolist()[:2] == ["B", "T"]


def test_a_logical_of_r(tmp_path):
    logical = h5py.enum_dtype({"FALSE": 0, "TRUE": 1, "NA": 2}, "u1")
    members = {"whole": np.array([1, 0, 1], logical), "gaps": np.array([1, 2, 0], logical)}
    (batch,) = cellpipes.open(with_obs(tmp_path / "a.h5ad", members), obs=list(members)).batch(3)
    assert batch["whole"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(batch["gaps"], [1, np.nan, 0])


def test_probes_of_space_ranger(tmp_path):
    scanpy = pytest.importorskip("scanpy")
    with h5py.File(samples.write_tenx_h5(tmp_path / "a.h5", [0, 2, 5]), "r+") as file:
        file["matrix/features/gene_id"] = np.array([b"G1", b"G1", b"G2"])
        file["matrix/filtered_barcodes"] = [True, False, False, True]
    expected = quietly(scanpy.read_10x_h5, tmp_path / "a.h5")
    cells = cellpipes.open(tmp_path / "a.h5", obs="filtered_barcodes")
    assert cells.var["rna"][expected.var.columns].to_dict("list") == expected.var.to_dict("list")
    assert cells.fetch(np.arange(4))["filtered_barcodes"].tolist() == list(expected.obs["filtered_barcodes"])


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_anndata_0_6_22_has_strings_of_any_length_in_its_compounds(tmp_path, compression):
    obs = np.array(
        [("a", 1, "u"), ("bb", 0, ""), ("é", 1, "w")], [("index", TEXT), ("kind", "i1"), ("note", TEXT)]
    )
    var = np.array([("x", "E1"), ("y", "E2")], [("index", TEXT), ("gene_ids", TEXT)])
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        members = {
            "X": counts(3, 2),
            "obs": obs,
            "var": var,
            "uns/kind_categories": np.array(["T", "B"], TEXT),
        }
        for name, values in members.items():
            file.create_dataset(name, data=values, compression=compression)
    expected, cells = quietly(ad.read_h5ad, tmp_path / "a.h5ad"), cellpipes.open(tmp_path / "a.h5ad")
    assert cells.obs.to_dict() == expected.obs.to_dict()
    assert cells.var["X"].to_dict() == expected.var.to_dict()
    np.testing.assert_array_equal(cells.fetch(np.arange(3))["X"], expected.X)


def test_true_sequences_in_a_compound_are_still_refused(tmp_path):
    with h5py.File(save(make("a"), tmp_path / "a.h5ad"), "r+") as file:
        del file["obs"]
        records = file.create_dataset("obs", (1,), [("index", TEXT), ("list", h5py.vlen_dtype("i4"))])
        records[0] = ("a", np.arange(3, dtype="i4"))
    with pytest.raises(ValueError, match="holds sequences"):
        len(cellpipes.open(tmp_path / "a.h5ad").obs)


@pytest.mark.parametrize("is_virtual", [False, True])
def test_a_million_names_that_take_next_to_no_room(tmp_path, is_virtual):
    names = np.char.zfill(np.arange(1_100_000).astype("S7"), 7)
    with h5py.File(save(make("a", "x"), tmp_path / "a.h5ad"), "r+") as file:
        del file["X"], file["obs/_index"]
        file["X"] = np.ones((len(names), 1), "u1")
        stored = file.create_dataset(
            "names", data=names, chunks=names.shape, shuffle=True, **hdf5plugin.Zstd(15)
        )
        if is_virtual:
            layout = h5py.VirtualLayout(names.shape, names.dtype)
            layout[:] = h5py.VirtualSource(stored)
            file.create_virtual_dataset("obs/_index", layout)
        else:
            file.move("names", "obs/_index")
        file.flush()
        assert file["obs/_index"].id.get_storage_size() * 100 < len(names)
    assert cellpipes.open(tmp_path / "a.h5ad").obs.index[-1] == "1099999"
