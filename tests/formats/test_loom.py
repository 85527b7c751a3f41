"""loom files, written here with h5py as the specification describes them."""

import pickle

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest

import cellpipes
from cellpipes._cli import main
from cellpipes._formats import loom as loom_format
from tests.formats import sources
from tests.formats.sources import assert_epoch, dense

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.gamma(0.5, 2, 70), (300, 70)).astype(np.uint16)
BARCODES, GENES = [f"cell:{i}" for i in range(300)], [f"IFN-γ{i}" for i in range(70)]  # noqa: RUF001
KINDS = ["naïve B", "T&NK", "R&not"] * 100
DATA = ad.AnnData(COUNTS.astype(np.float32), pd.DataFrame(index=BARCODES), pd.DataFrame(index=GENES))
AS_LOOMPY = {"chunks": (64, 64), "maxshape": (70, None), "compression": "gzip", "compression_opts": 2}


def write_loom(path, values=COUNTS, version=3, storage=AS_LOOMPY, names=("CellID", "Gene"), **more):
    def text(strings):
        if version == 3:
            return np.array(strings, h5py.string_dtype())
        return np.array([each.encode("ascii", "xmlcharrefreplace") for each in strings])

    with h5py.File(path, "w") as file:
        file.create_dataset("matrix", data=values.T, **storage)
        file[f"col_attrs/{names[0]}"], file[f"row_attrs/{names[1]}"] = text(BARCODES), text(GENES)
        file["col_attrs/kind"], file["col_attrs/n_counts"] = text(KINDS), COUNTS.sum(1, np.int32)
        for name in ("layers", "row_graphs", "col_graphs"):
            file.create_group(name)
        if version == 3:
            file["attrs/LOOM_SPEC_VERSION"] = "3.0.0"
        file.update(more)
    return path


@pytest.fixture(scope="module")
def loom(tmp_path_factory):
    more = {
        "layers/halves": COUNTS.T / 2,
        "col_attrs/X_umap": COUNTS[:, :2].astype(np.float32),
        "row_attrs/PCs": np.ones((70, 3)),
        "col_graphs/knn/a": [0],
    }
    return write_loom(tmp_path_factory.mktemp("loom") / "cells.loom", **more)


@pytest.mark.parametrize("version", [2, 3])
def test_values_names_and_labels(tmp_path, version):
    cells = cellpipes.open(write_loom(tmp_path / "a", version=version), obs=["kind", "n_counts"])
    (batch,) = cells.batch(300)
    assert isinstance(batch["X"], cellpipes.CSR)
    np.testing.assert_array_equal(batch["X"].to_dense().numpy(), DATA.X, strict=True)
    np.testing.assert_array_equal(batch["n_counts"], COUNTS.sum(1))
    assert list(cells.labels("kind", batch["kind"])) == KINDS
    assert (list(cells.obs.index), list(cells.var["X"].index)) == (BARCODES, GENES)
    assert list(cells.obs) == ["kind", "n_counts"]


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        ("f4", {}),
        (">i4", {"chunks": (16, 7), "compression": "gzip", "shuffle": True}),
        ("f8", {"chunks": (70, 1), "compression": "lzf"}),
        ("f2", {"chunks": (3, 300)}),
        ("u1", {"chunks": (32, 32), "scaleoffset": 0}),
        ("u2", {"chunks": (32, 500), "maxshape": (None, None), "fletcher32": True}),
    ],
)
def test_any_storage_and_any_rows(tmp_path, monkeypatch, dtype, storage):
    monkeypatch.setattr(loom_format, "_STRIP_VALUES", 1000)
    cells = cellpipes.open(write_loom(tmp_path / "a", COUNTS.astype(dtype), storage=storage))
    assert_epoch(cells.batch(300), "X", COUNTS)
    for rows in ([299], [5, 290, 5, 64, 63], RNG.integers(300, size=40)):
        np.testing.assert_array_equal(cells.fetch(rows)["X"].to_dense(), COUNTS[rows])


def test_chunks_that_were_never_written_are_zeros_on_request(tmp_path):
    with h5py.File(write_loom(tmp_path / "a"), "r+") as file:
        file.create_dataset("layers/some", (70, 300), "f4", **AS_LOOMPY)[:64, 64:128] = 1
        expected = file["layers/some"][()].T
    with pytest.raises(OSError, match="layers/some was never written"):
        cellpipes.open(tmp_path / "a", matrices="layers/some")
    cells = cellpipes.open(tmp_path / "a", matrices={"X": "layers/some"}, missing_chunks="fill")
    assert_epoch(cells.batch(99), "X", expected)


def test_the_spliced_layer_is_x_as_in_anndata(tmp_path):
    path = write_loom(tmp_path / "a", **{"layers/spliced": COUNTS.T // 2})
    (batch,) = cellpipes.open(path, matrices=["X", "layers/matrix", "layers/spliced"]).batch(300)
    np.testing.assert_array_equal(batch["X"].to_dense().numpy(), np.float32(COUNTS // 2), strict=True)
    np.testing.assert_array_equal(batch["layers/matrix"].to_dense(), COUNTS)
    np.testing.assert_array_equal(batch["layers/spliced"].to_dense(), COUNTS // 2)


def test_attributes_with_further_dimensions(tmp_path):
    fields = np.rec.fromarrays([COUNTS[:, 0], COUNTS[:, 1] / 1], names="_X,_Y")
    more = {"two": COUNTS[:, :2], "cube": COUNTS[:, :6].reshape(300, 2, 3), "fields": fields}
    more |= {"one": COUNTS[:, :1], "words": np.full((300, 2), b"a")}
    path = write_loom(tmp_path / "a", **{f"col_attrs/{name}": values for name, values in more.items()})
    (batch,) = cellpipes.open(path, matrices=["obsm/two", "obsm/cube", "obsm/fields"], obs="one").batch(300)
    for key, width in [("obsm/two", 2), ("obsm/cube", 6), ("obsm/fields", 2)]:
        np.testing.assert_array_equal(batch[key], COUNTS[:, :width])
    np.testing.assert_array_equal(batch["one"], COUNTS[:, 0])


@pytest.mark.parametrize("names", [("obs_names", "var_names"), ("cell_names", "ensembl_id"), ("a", "b")])
def test_the_customary_indexes(tmp_path, names):
    path = write_loom(tmp_path / "a", names=names)
    cells = cellpipes.open(path)
    expected = (BARCODES[-1], GENES[-1]) if names[0] != "a" else ("299", "69")
    assert (cells.obs.index[-1], cells.var["X"].index[-1]) == expected
    assert list(cellpipes.open(path, var_names=names[1]).var["X"].index) == GENES


def test_a_matrix_of_cells_by_genes_is_refused_also_with_no_index(tmp_path):
    path = write_loom(tmp_path / "a", COUNTS.T, storage={}, names=("barcode", "symbol"))
    with pytest.raises(ValueError, match=r"has 300 values, but the matrix has 70.*genes by cells"):
        cellpipes.open(path)


def test_shuffle_and_resume(loom):
    sources.check_shuffle_and_resume(loom, "X", DATA)


def test_stack(loom, tmp_path):
    sources.check_stack_with_h5ad(loom, "X", DATA, tmp_path)


def test_cache_and_statistics(loom, tmp_path):
    sources.check_cache(loom, "X", DATA, tmp_path)
    sources.check_statistics(loom, "X", DATA)


def test_inspect(loom, capsys):
    report = sources.inspected(loom, capsys)
    assert (report["format"], report["cells"], report["obs"]["kind"]["classes"]) == ("loom", 300, 3)
    assert list(report["matrices"]) == ["X", "layers/halves", "obsm/X_umap"]
    assert {"layout": "dense", "compression": "gzip", "values": "counts"}.items() <= report["matrices"][
        "X"
    ].items()


def test_repack(loom, tmp_path, capsys):
    assert main(["repack", str(loom), str(tmp_path / "a.h5ad")]) == 0
    written, said = ad.read_h5ad(tmp_path / "a.h5ad"), "".join(capsys.readouterr())
    np.testing.assert_array_equal(dense(written.layers["halves"]), COUNTS / 2)
    np.testing.assert_array_equal(written.obsm["X_umap"], COUNTS[:, :2])
    assert (list(written.obs["kind"]), list(written.var_names)) == (KINDS, GENES)
    assert "row_attrs/PCs" in said
    assert "col_graphs" in said


def test_workers_and_pickles(loom):
    cells = pickle.loads(pickle.dumps(cellpipes.open(loom)))
    assert_epoch(cells.shuffle(seed=0).batch(64), "X", COUNTS, workers=1)


def test_on_a_web_server(tmp_path, web):
    cells = cellpipes.open(web.url(write_loom(tmp_path / "a")), obs="kind")
    assert_epoch(cells.shuffle(seed=0).batch(64), "X", COUNTS)


def test_a_file_that_changes_is_noticed(tmp_path):
    cells = cellpipes.open(write_loom(tmp_path / "a"))
    cells.cache(tmp_path / "cache")
    write_loom(tmp_path / "a", COUNTS + 1)
    with pytest.raises(OSError, match="has changed since it was opened"):
        cells.fetch([0])
    assert_epoch(cellpipes.open(tmp_path / "a").cache(tmp_path / "cache").batch(300), "X", COUNTS + 1)


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"col_attrs/short": [1]}, {"obs": "short"}, "col_attrs/short has 1 values, but the matrix has 300"),
        ({"layers/turned": COUNTS}, {"matrices": "layers/turned"}, "seems to be transposed"),
        ({"layers/flat": [1]}, {"matrices": "layers/flat"}, "layers/flat is not a matrix of numbers"),
    ],
)
def test_parts_that_do_not_fit(tmp_path, more, options, message):
    with pytest.raises(ValueError, match=message):
        cellpipes.open(write_loom(tmp_path / "a", **more), **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::loompy")
def test_a_file_from_loompy_is_what_anndata_reads(tmp_path):
    loompy = pytest.importorskip("loompy")
    layers = {"": COUNTS.T, "spliced": COUNTS.T // 2, "unspliced": COUNTS.T - COUNTS.T // 2}
    by_cell = {"CellID": BARCODES, "kind": ["naïve B", "T&NK", "a<b"] * 100, "umap": COUNTS[:, :2] / 3}
    loompy.create(str(tmp_path / "a"), layers, {"Gene": GENES, "length": np.arange(70)}, by_cell)
    data = ad.io.read_loom(tmp_path / "a")
    expected = {"X": data.X, "obsm/umap": data.obsm["umap"]}
    expected |= {f"layers/{name}": values for name, values in data.layers.items()}
    cells = cellpipes.open(tmp_path / "a", matrices=list(expected))
    (batch,) = cells.batch(300).densify()
    for key, values in expected.items():
        np.testing.assert_array_equal(batch[key], np.float32(dense(values)))
    assert (list(cells.obs), list(cells.var["X"])) == (list(data.obs), list(data.var))
    # loompy itself drops the characters beyond ASCII when it reads them back.
    assert (list(cells.obs["kind"]), list(cells.var["X"].index)) == (by_cell["kind"], GENES)


def test_a_file_from_kb_python(shared_data):
    with h5py.File(shared_data / "kallisto_genes.loom") as file:
        values, genes = file["matrix"][()].T, list(file["row_attrs/var_names"].asstr())
    cells = cellpipes.open(shared_data / "kallisto_genes.loom")
    assert_epoch(cells.shuffle(seed=0).batch(8), "X", values)
    assert (cells.obs.index[0], list(cells.var["X"].index)) == ("AACTCAGAGAGTCGGT", genes)


def test_the_fields_of_an_attribute_name_its_features(tmp_path):
    fields = np.rec.fromarrays([COUNTS[:, 0].astype(">i4"), COUNTS[:, 1] / 2], names=["SOX10(+)", "OLIG1(+)"])
    cells = cellpipes.open(
        write_loom(tmp_path / "a", **{"col_attrs/auc": fields}), matrices={"auc": "obsm/auc"}
    )
    assert cells.var["auc"].index.tolist() == ["SOX10(+)", "OLIG1(+)"]
    np.testing.assert_array_equal(
        cells.select("auc", ["OLIG1(+)"]).fetch(range(300))["auc"], COUNTS[:, 1:2] / 2
    )


def test_the_regulons_of_a_public_file(shared_samples):
    with h5py.File(path := shared_samples / "scope_regulons.loom") as file:
        name, stored = next((key, node[:]) for key, node in file["col_attrs"].items() if "AUC" in key)
    cells = cellpipes.open(path, matrices={"auc": f"obsm/{name}"})
    assert cells.var["auc"].index.tolist() == list(stored.dtype.names)
    np.testing.assert_array_equal(cells.fetch(range(len(cells)))["auc"], stored.tolist())


def test_a_state_from_before_fields_had_names_still_resumes(tmp_path):
    identity = {"barcodes": "300 cells, 090def7758b7c5f0", "matrix obsm/auc": "obsm/auc, 2 features, unnamed"}
    identity |= {"cells": 300, "rows": "all", "order": "stored", "draws": 0, "weights": None, "size": 100}
    identity |= {"drop_last": False, "min_size": 1, "by": None, "transforms": ""}
    state = {"format_version": 1, "plan_version": 1, "epoch": 0, "legs": [[1, 1]], "finished": False}
    state |= {"settings": {"seed": 0, "block": 1, "window": 4096}, "identity": identity}

    def resumed(names):
        fields = {"col_attrs/auc": np.rec.fromarrays(COUNTS[:, : len(names)].T, names=names)}
        cells = cellpipes.open(write_loom(tmp_path / names[-1], **fields), matrices="obsm/auc")
        with cells.batch(100).loader() as loader:
            loader.load_state_dict(state)
            return [int(batch["index"][0]) for batch in loader]

    assert resumed(["a", "b"]) == [100, 200]
    with pytest.raises(ValueError, match="3 features"):
        resumed(["a", "b", "c"])
