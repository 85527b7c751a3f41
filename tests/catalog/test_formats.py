"""Generated files with the peculiarities of real ones."""

import codecs
import shutil

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cellpipes
from tests.catalog import samples
from tests.catalog.samples import (
    TENX_COUNTS,
    assert_holds,
    column,
    counts,
    fingerprint,
    labels,
    make,
    multi,
    presence_masks,
    read,
    save,
    table,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::anndata.OldFormatWarning")
VALUES = counts(3, 2)


def test_anndata_0_6(tmp_path):
    raw = sp.csr_matrix(counts(3, 3, 1))
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X"] = VALUES
        rows = [(b"a", 1, 0, 5), (b"b", -1, 0, 6), ("é".encode(), 0, 0, 7)]
        file["obs"] = np.array(rows, [("index", "S2"), ("kind", "i1"), ("one", "i1"), ("n", ">i4")])
        file["var"] = np.array([(b"x",), (b"y",)], [("index", "S1")])
        file["obsm"] = np.array([(row,) for row in VALUES + 1], [("X_pca", "f4", (2,))])
        file["uns/kind_categories"], file["uns/one_categories"] = np.array([b"T", b"B"]), b"only"
        file["uns/n_categories"] = np.array([b"for var"])
        file["raw.var"] = np.array([(b"x",), (b"y",), (b"z",)], [("index", "S1")])
        group = file.create_group("raw.X")
        group.attrs.update(h5sparse_format="csr", h5sparse_shape=raw.shape)
        group.update(data=raw.data, indices=raw.indices, indptr=raw.indptr)
    cells = cellpipes.open(
        tmp_path / "old.h5ad", matrices=["X", "raw/X", "obsm/X_pca"], obs=["kind", "one", "n"]
    )
    assert table(cells).to_dict("split") == {
        "index": list("abé"),
        "columns": list("xy"),
        "data": VALUES.tolist(),
    }
    np.testing.assert_array_equal(table(cells, "raw/X")[list("xyz")], raw.toarray())
    np.testing.assert_array_equal(table(cells, "obsm/X_pca"), VALUES + 1)
    assert labels(cells, "kind") == ["B", None, "T"]
    assert labels(cells, "one") == ["only"] * 3
    assert column(cells, "n").tolist() == [5, 6, 7]


def bare_file(path):
    file = h5py.File(path, "w")
    file.update({"X": VALUES, "obs/cell": np.array([b"a", b"b", b"c"]), "var/_index": np.array([b"x", b"y"])})
    file["obs"].attrs["_index"] = "cell"
    return file


def test_anndata_0_7(tmp_path):
    with bare_file(tmp_path / "old.h5ad") as file:
        file["obs/kind"], file["obs/__categories/kind"] = np.array([1, -1, 0], "i1"), ["T", "B"]
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        file["obs/__categories/kind"].attrs["ordered"] = True
    obs = cellpipes.open(tmp_path / "old.h5ad").obs
    expected = pd.DataFrame({"kind": pd.Categorical(["B", None, "T"], ["T", "B"], True)}, list("abc"))
    pd.testing.assert_frame_equal(obs, expected)


def test_the_habits_of_r_writers(tmp_path):
    with bare_file(tmp_path / "r.h5ad") as file:
        file["obs"].attrs.update({"_index": np.array([b"cell"]), "encoding-type": np.array([b"dataframe"])})
        file["obs"].attrs["column-order"] = np.array([b"kind", b"one", b"flag", b"n", b"place"])
        file["obs/kind/codes"] = np.array([0, -(2**31), 1], "i4")
        file["obs/kind/categories"] = np.array([b"T", b"B"])
        file["obs/kind"].attrs["ordered"] = np.array([0], "i1")
        file["obs/one/codes"], file["obs/one/categories"] = np.array([0, np.nan, 0]), "only"
        file["obs/flag/values"], file["obs/flag/mask"] = [True, False, False], np.array([0, 1, 0], "i1")
        file["obs/n"] = np.array([[1], [2], [3]], ">i4")
        file["obs/place"] = np.array(["Köln".encode("latin-1"), "Köln".encode(), b""])
        file["var"].attrs["column-order"] = "symbol"
        file["var/symbol"] = ["X1", "Y1"]
        file["raw/X"], file["raw/var/_index"] = VALUES, np.array([7, 8])
        file["raw/var"].attrs["column-order"] = np.zeros(0)
    cells = cellpipes.open(
        tmp_path / "r.h5ad", matrices=["X", "raw/X"], obs=["kind", "one", "flag", "n", "place"]
    )
    assert labels(cells, "kind") == ["T", None, "B"]
    assert labels(cells, "one") == ["only", None, "only"]
    assert labels(cells, "place") == ["Köln", "Köln", ""]
    np.testing.assert_array_equal(column(cells, "flag"), [1, np.nan, 0])
    assert column(cells, "n").tolist() == [1, 2, 3]
    assert cells.var["X"].to_dict() == {"symbol": {"x": "X1", "y": "Y1"}}
    assert list(cells.var["raw/X"].index) == ["7", "8"]


@pytest.mark.skipif(not hasattr(ad, "WriteCompat"), reason="needs anndata 0.14 to write")
@pytest.mark.parametrize("writer", ["write_h5ad", "write_zarr"])
def test_anndata_0_14_with_numbered_members(tmp_path, writer):
    adata = make("abc", "xy", **{"CD4/CD8": [1, 2, 3], "kind": list("BTB")})
    adata.layers.update({"keys": VALUES + 1, "a/b": VALUES})
    adata.obsm["prot"] = adata.obs[["CD4/CD8"]]
    samples.quietly(getattr(adata, writer), tmp_path / "new", compat="0.14")
    cells = cellpipes.open(tmp_path / "new", matrices=["X", "layers/a/b", "layers/keys", "obsm/prot"])
    assert_holds(cells, "X", adata)
    assert cells.obs.to_dict() == adata.obs.to_dict()
    np.testing.assert_array_equal(table(cells, "layers/a/b"), VALUES)
    np.testing.assert_array_equal(table(cells, "layers/keys"), VALUES + 1)
    assert table(cells, "obsm/prot").to_dict("list") == {"CD4/CD8": [1, 2, 3]}
    with pytest.raises(KeyError, match="'layers/a/b'"):
        cellpipes.open(tmp_path / "new", matrices="layers/item_0")


def test_a_table_with_no_index(tmp_path):
    with bare_file(tmp_path / "new.h5ad") as file:
        file.update({"obs/columns": ["n"], "obs/column_0": [4, 5, 6]})
        file["obs"].attrs.update(
            {"encoding-type": "dataframe", "encoding-version": "0.3.0", "df:shape": [3, 1]}
        )
    assert cellpipes.open(tmp_path / "new.h5ad").obs.to_dict() == {"n": {"0": 4, "1": 5, "2": 6}}


def test_an_index_of_values_and_mask(tmp_path):
    with bare_file(tmp_path / "new.h5ad") as file:
        del file["obs/cell"]
        file["obs/cell/values"], file["obs/cell/mask"] = ["p", "q", "r"], np.zeros(3, bool)
    assert list(cellpipes.open(tmp_path / "new.h5ad").obs.index) == ["p", "q", "r"]


@pytest.mark.parametrize(("order", "keys"), [(None, "abc"), (["c"], "cab"), (["b", "gone", "c", "a"], "bca")])
def test_an_early_h5mu_with_no_user_block_obsmap_or_full_order(tmp_path, order, keys):
    modalities = {key: make(genes=[key], seed=i) for i, key in enumerate("cba")}
    with (
        h5py.File(save(multi(**modalities), tmp_path / "a.h5mu")) as new,
        h5py.File(tmp_path / "b", "w") as old,
    ):
        new.copy("mod", old)
        del old["mod"].attrs["mod-order"]
        old["mod"].attrs.update({"mod-order": order} if order else {})
    cells = cellpipes.open(tmp_path / "b")
    assert list(cells.var) == list(keys)
    assert_holds(cells, "b", modalities["b"])


@pytest.mark.parametrize("ending", ["h5ad", "zarr"])
def test_obsm_of_every_kind(tmp_path, ending):
    adata = make("abc")
    frame = pd.DataFrame({"CD3": [1, 2, 3], "CD4": pd.array([4, None, 6], "Int32")}, adata.obs_names)
    adata.obsm.update(
        frame=frame, sparse=sp.csr_matrix(VALUES), vector=np.arange(3), text=frame.assign(s="x")
    )
    for data in (adata, save(adata, tmp_path / f"a.{ending}")):
        cells = cellpipes.open(data, matrices={key: f"obsm/{key}" for key in ("frame", "sparse", "vector")})
        np.testing.assert_array_equal(table(cells, "frame")[["CD3", "CD4"]], [[1, 4], [2, np.nan], [3, 6]])
        np.testing.assert_array_equal(table(cells, "sparse"), VALUES)
        assert read(cells, "vector").tolist() == [[0], [1], [2]]
        with pytest.raises(TypeError, match=r"obsm/text.*not numbers: 's'"):
            cellpipes.open(data, matrices="obsm/text")


def test_an_obsm_as_wide_as_a_genome(tmp_path):
    adata = make("a")
    adata.obsm["fragments"] = sp.csr_matrix(([5], [3 * 10**9], [0, 1]), (1, 3 * 10**9 + 1))
    cells = cellpipes.open([save(adata, tmp_path / "a.h5ad")] * 2, matrices={"X": "obsm/fragments"})
    assert cells.fetch([0, 1])["X"].indices.tolist() == [3 * 10**9] * 2
    assert cells.measured["X"].shape == (2, len(cells.var["X"]))
    assert "3000000001 features" in fingerprint(cells)["matrix X"]


def test_what_is_not_asked_for_is_not_read(tmp_path):
    adata = make(kind=list("BTBT"))
    path = save(adata, tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        for member in ("layers/huge", "obsm/huge", "uns/huge", "obs/huge"):
            file.create_dataset(member, (4, 10**12), "f8", chunks=(1, 1000))
        file["obs"].attrs["column-order"] = ["kind", "huge"]
    cells = cellpipes.open(path, obs="kind")
    np.testing.assert_array_equal(read(cells), adata.X.toarray())
    assert list(cells.var["X"].index) == list(adata.var_names)
    # `.obs` would read the huge column, so a Series, which is aligned by barcode, checks the barcodes.
    numbered = cells.assign(row=pd.Series(range(4), adata.obs_names)[::-1])
    assert column(numbered, "row").tolist() == [0, 1, 2, 3]


def test_tables_and_matrices_linked_from_another_file(tmp_path):
    adata = make("pqrs", seed=1, kind=list("BTBT"))
    save(adata, tmp_path / "other.h5ad")
    with h5py.File(save(make(), tmp_path / "a.h5ad"), "r+") as file:
        for member in ("X", "obs"):
            del file[member]
            file[member] = h5py.ExternalLink("other.h5ad", member)
    cells = cellpipes.open(tmp_path / "a.h5ad", obs="kind")
    assert_holds(cells, "X", adata)
    assert labels(cells, "kind") == list("BTBT")


def test_content_decides_and_any_name_will_do(tmp_path, monkeypatch):
    adata = make()
    monkeypatch.setenv("HOME", str(tmp_path))
    save(multi(rna=adata), tmp_path / "a.h5mu").rename(tmp_path / "données [1].h5ad")
    shutil.make_archive(tmp_path / "b", "zip", save(adata, tmp_path / "b.zarr"))
    assert_holds(cellpipes.open("~/données [1].h5ad"), "rna", adata)
    assert_holds(cellpipes.open((tmp_path / "b.zip").rename(tmp_path / "b.h5")), "X", adata)


def assert_is_the_tenx_sample(cells):
    columns = {"rna": [0, 2, 5], "prot": [1], "atac": [3], "CRISPR Guide Capture": [4]}
    assert list(cells.var) == list(columns)
    assert list(cells.obs.index) == samples.TENX_BARCODES
    for key, own in columns.items():
        np.testing.assert_array_equal(read(cells, key), TENX_COUNTS[:, own])
        found = cells.var[key].reset_index()[["gene_ids", "index", "feature_types"]]
        assert list(found.itertuples(index=False, name=None)) == [samples.TENX_FEATURES[i] for i in own]
        assert presence_masks(cells)[key] == [True] * 4


def test_cell_ranger_3(tmp_path):
    path = samples.write_tenx_h5(tmp_path / "filtered.h5")
    assert_is_the_tenx_sample(cellpipes.open(path))
    assert list(cellpipes.open(path, var_names="gene_ids").var["rna"].index) == ["E1", "E2", "E3"]
    assert list(cellpipes.open({"prot": path}).var["prot"].index) == ["CD3"]


@pytest.mark.parametrize(("genomes", "keys"), [(["hg19"], ["rna"]), (["hg19", "mm10"], ["hg19", "mm10"])])
def test_cell_ranger_2(tmp_path, genomes, keys):
    with h5py.File(tmp_path / "v2.h5", "w") as file:
        for i, genome in enumerate(genomes):
            samples.write_tenx_group(file.create_group(genome), TENX_COUNTS[:, i : i + 2])
            file[genome].update(genes=np.array([b"E1", b"E2"]), gene_names=np.array([b"x", b"y"]))
    cells = cellpipes.open(tmp_path / "v2.h5")
    assert list(cells.var) == keys
    for i, key in enumerate(keys):
        np.testing.assert_array_equal(table(cells, key), TENX_COUNTS[:, i : i + 2])
        assert cells.var[key].to_dict() == {"gene_ids": {"x": "E1", "y": "E2"}}


SPELLINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "blank lines": lambda text: f"{text}\n \n\t\t\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.encode("cp1252"),
    "quoted": lambda text: ('"' + text.replace("\t", '"\t"').replace("\n", '"\n"')[:-1]).encode(),
    "commas": lambda text: text.replace("\t", ",").encode(),
    "heading": lambda text: (("id\tname\ttype\n" if "\t" in text else "x\n") + text).encode(),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_mtx_folders(tmp_path, spelling, zipped):
    assert_is_the_tenx_sample(
        cellpipes.open(samples.write_mtx(tmp_path, zipped=zipped, spell=SPELLINGS[spelling]))
    )


@pytest.mark.parametrize("fields", [1, 2])
def test_mtx_with_genes_alone(tmp_path, fields):
    found = table(cellpipes.open(samples.write_mtx(tmp_path, features="genes.tsv", fields=fields)), "rna")
    np.testing.assert_array_equal(found, TENX_COUNTS)
    assert list(found) == [row[fields - 1] for row in samples.TENX_FEATURES]


def test_mtx_with_another_third_column_and_a_gene_that_looks_like_a_heading(tmp_path):
    samples.write_mtx(tmp_path)
    (tmp_path / "features.tsv").write_text("".join(f"{gene}\t{gene}\tchr{gene}\n" for gene in "xyzuvw"))
    assert list(table(cellpipes.open(tmp_path), "rna")) == list("xyzuvw")


def test_mtx_with_peaks(tmp_path):
    (samples.write_mtx(tmp_path) / "features.tsv").unlink()
    (tmp_path / "peaks.bed").write_text("# comment\n" + "".join(f"chr1\t{i}\t9\n" for i in range(6)))
    assert list(table(cellpipes.open(tmp_path), "atac")) == [f"chr1:{i}-9" for i in range(6)]


def test_mtx_from_geo(tmp_path):
    assert_is_the_tenx_sample(cellpipes.open(samples.write_mtx(tmp_path, prefix="GSM1_a_", zipped=True)))
    samples.write_mtx(tmp_path, prefix="GSM2.", fields=2)
    assert_is_the_tenx_sample(cellpipes.open(tmp_path / "GSM1_a_matrix.mtx.gz"))
    with pytest.raises(ValueError, match=r"several matrices: 'GSM1_a_matrix.mtx.gz', 'GSM2.matrix.mtx'"):
        cellpipes.open(tmp_path)
