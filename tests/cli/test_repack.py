import re
import shlex
import tracemalloc
import warnings
from pathlib import Path

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import cellpipes
import cellpipes.simulate
from cellpipes._matrix import convert
from cellpipes._write import elements
from tests.cli.files import (
    PUBLIC_FILES,
    assert_same_cells,
    assert_same_table,
    cells,
    dense,
    listed,
    paired,
    read,
    save,
    save_mtx,
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in PUBLIC_FILES if "h5ad" in name or "pbmc68k" in name])
def test_public_anndata_files_keep_their_values(run, shared_data, name):
    source = shared_data / name
    run("repack", source, "out.h5ad")
    if "zarr" in name:  # Element by element, since older zarr cannot parse a type in its uns.
        root = zarr.open_group(zarr.storage.ZipStore(source), mode="r", use_consolidated=False)
        parts = {key: anndata.io.read_elem(root[key]) for key in ("X", "obs", "var", "layers", "obsm")}
        expected = anndata.AnnData(**parts)
    else:
        expected = read(source)
    found = read("out.h5ad")
    assert_same_cells(found, expected)
    assert set(found.obsm) == set(expected.obsm) - {"df"}
    for key, values in found.obsm.items():
        if scipy.sparse.issparse(values):
            assert values.shape == expected.obsm[key].shape
            # Entry by entry: scipy 1.13's `sum` makes a vector as long as the matrix is wide, here a genome.
            for ours, theirs in zip(*map(scipy.sparse.find, (values, expected.obsm[key])), strict=True):
                assert_array_equal(ours, theirs)
        else:
            assert_array_equal(values, expected.obsm[key])


@pytest.mark.parametrize("name", [name for name in PUBLIC_FILES if name.endswith("h5mu")])
def test_public_mudata_files_keep_their_values(run, shared_data, name):
    run("repack", shared_data / name, "out.h5mu")
    found = read("out.h5mu")
    with h5py.File(shared_data / name) as file, warnings.catch_warnings(action="ignore"):
        assert set(found.mod) == set(file["mod"])
        assert found.axis == file.attrs.get("axis", 0)
        for key in found.mod:
            parts = {part: anndata.io.read_elem(file["mod"][key][part]) for part in ("X", "obs", "var")}
            assert_same_cells(found[key], anndata.AnnData(**parts))
    if "no_obsmap" not in name:  # The newest mudata cannot open that one whole.
        expected = read(shared_data / name)
        assert_same_table(found.obs, expected.obs)
        assert_same_table(found.var, expected.var)
        for key in found.mod:
            assert_array_equal(found.obsmap[key].ravel(), expected.obsmap[key].ravel())


@pytest.mark.filterwarnings("ignore")
def test_cell_ranger_files_equal_scanpys(run, shared_data):
    run("repack", shared_data / "tenx_v3_mtx", "rna.h5ad")
    run("repack", shared_data / "tenx_citeseq_rna_adt.h5", "both.h5mu")
    both = scanpy.read_10x_h5(shared_data / "tenx_citeseq_rna_adt.h5", gex_only=False)
    for found, expected in [
        (read("rna.h5ad"), scanpy.read_10x_mtx(shared_data / "tenx_v3_mtx", make_unique=False)),
        (read("both.h5mu")["prot"], both[:, (both.var["feature_types"] == "Antibody Capture").to_numpy()]),
    ]:
        assert_array_equal(dense(found.X), dense(expected.X))
        assert list(found.obs_names) == list(expected.obs_names)
        assert list(found.var["gene_ids"]) == list(expected.var["gene_ids"])


def test_everything_about_cells_is_kept_and_the_rest_is_named(run, monkeypatch):
    monkeypatch.setattr(elements, "SLAB", 7)
    data = cells(
        kind=pd.Categorical(["b", "a", None, "b", "é", "a"], ["é", "b", "unused", "a"], ordered=True),
        count=pd.array([1, None, 2**60 + 1, 4, 5, 6], "Int64"),
        flag=pd.array([True, None, False, True, True, False]),
        name=list("uvwxyz"),
        cluster=pd.Categorical([3, 1, 3, 3, 1, 1]),
    )
    data.obs.index.name = "barcode"
    data.raw = cells(genes="stuvwxyz", seed=1)
    data.layers["csc"], data.layers["dense"] = data.X.tocsc() * 2, -dense(data.X).astype(np.int16)
    data.obsm["X_umap"] = np.arange(12.0).reshape(6, 2)
    data.obsm["protein"] = pd.DataFrame({"CD3": range(6), "CD4": range(6, 12)}, index=data.obs_names)
    data.obsp["distances"], data.uns["about"] = scipy.sparse.eye(6, format="csr"), "text"
    out = run("repack", save(data, "in.h5ad", compression="gzip"), "out.h5ad")
    found = read("out.h5ad")
    assert_same_cells(found, data)
    assert found.obs.index.name == "barcode"
    assert_array_equal(found.obsm["X_umap"], data.obsm["X_umap"])
    assert_same_table(found.obsm["protein"], data.obsm["protein"])
    assert "Left out: obsp, uns." in out
    with h5py.File("out.h5ad") as file:
        assert (file["X/data"].compression, file["X/indptr"].dtype) == (None, np.int32)


@pytest.mark.filterwarnings("ignore")
def test_awkward_columns_and_backed_reading(run):
    data = cells("abc", empty=pd.Categorical([None] * 3, []), truth=pd.Categorical([True, False, True]))
    data.obs["note"], data.obs["ratio"] = pd.array(["x", None, "y"], "string"), [0.5, np.nan, 2]
    with h5py.File(save(data, "in.h5ad"), "r+") as file:  # As anndata up to 0.12 stores a slash.
        file.move("obs/ratio", "obs/CD4/CD8")
        file["obs"].attrs["column-order"] = ["empty", "truth", "note", "CD4/CD8"]
    run("repack", "in.h5ad", "out.h5ad")
    found = anndata.read_h5ad("out.h5ad", backed="r")
    assert {name: listed(column) for name, column in found.obs.items()} == {
        "empty": [None] * 3,
        "truth": [True, False, True],
        "note": ["x", None, "y"],
        "CD4/CD8": [0.5, None, 2],
    }
    assert_array_equal(dense(found.X[1:]), dense(data.X[1:]))
    found.file.close()


def test_repeats_are_summed_and_columns_sorted(run):
    data = cells("ab")
    data.X = scipy.sparse.csr_matrix(([1.0, 2.0, 4.0], [3, 0, 3], [0, 3, 3]), shape=(2, 4))
    run("repack", save(data, "in.h5ad"), "out.h5ad")
    found = read("out.h5ad").X
    assert (list(found.indices), list(found.data), list(found.indptr)) == ([0, 3], [2, 5], [0, 2, 2])


def test_offsets_widen_when_they_must(run, monkeypatch):
    data = cells()
    monkeypatch.setattr(elements, "NARROW_OFFSETS", data.X.nnz - 1)
    run("repack", save(data, "in.h5ad"), "out.h5ad")
    with h5py.File("out.h5ad") as file:
        assert file["X/indptr"].dtype == np.int64
    assert_same_cells(read("out.h5ad"), data)


@pytest.mark.parametrize(("barcodes", "genes"), [("", "xy"), ("ab", "")])
def test_empty_files(run, barcodes, genes):
    run("repack", save(cells(barcodes, genes), "in.h5ad"), "out.h5ad")
    assert read("out.h5ad").shape == (len(barcodes), len(genes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_stacking_equals_concat(run, refusal, join):
    a, b = cells("abc", "wxy", kind=["B", "T", "B"], age=[1, 2, 3]), cells("cd", "zyx", 1, kind=["NK", "T"])
    a.var["mito"], a.layers["only_a"] = [True, False, False], a.X
    b.X = dense(b.X)
    sources = save(a, "a.h5ad"), save(b, "b.h5ad")
    assert "--join inner" in refusal("repack", *sources, "out.h5ad")
    out = run("repack", *sources, "out.h5ad", "--join", join)
    found, expected = read("out.h5ad"), anndata.concat([a, b], join=join)
    assert sorted(found.var_names) == sorted(expected.var_names)
    assert_array_equal(dense(found[:, expected.var_names].X), dense(expected.X))
    assert list(found.obs_names) == list("abccd")
    assert list(found.obs["kind"]) == ["B", "T", "B", "NK", "T"]
    assert listed(found.obs["age"]) == [1, 2, 3, None, None]
    assert listed(found.var["mito"]) == ([False, False] if join == "inner" else [True, False, False, None])
    assert "layers/only_a (not in every source)" in out


def test_features_are_matched_by_a_column(run, refusal):
    a, b = cells("ab", "xy"), cells("cd", ["id2", "id1"], 1)
    a.var["id"] = ["id1", "id2"]
    sources = save(a, "a.h5ad"), save(b, "b.h5ad")
    assert "Did you mean 'id'" in refusal("repack", sources[0], "out.h5ad", "--var-names", "ids")
    run("repack", *sources, "out.h5ad", "--var-names", "id")
    assert_array_equal(dense(read("out.h5ad").X), np.vstack([dense(a.X), dense(b.X)[:, ::-1]]))


def test_paired_files_keep_absent_cells_absent(run):
    rna, atac = cells("ab", kind=["B", "T"]), cells("cb", "pq", 1, depth=[7, 8])
    run("repack", f"rna={save(rna, 'r.h5ad')}", f"atac={save(atac, 'a.h5ad')}", "out.h5mu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = mudata.read_h5mu("out.h5mu")
    assert not [each for each in caught if each.category is UserWarning]
    assert (list(found.mod), list(found.obs_names)) == (["rna", "atac"], list("abc"))
    assert_same_cells(found["rna"], rna)
    assert_same_cells(found["atac"], atac)
    with h5py.File("out.h5mu") as file:
        assert list(file["obsmap/atac"]) == [0, 2, 1]
    assert list(cellpipes.open("out.h5mu").present["rna"]) == [True, True, False]


def test_stacked_samples_with_the_same_barcodes_stay_apart(run):
    first = paired(rna=cells("ab"), atac=cells("a", "pq", 1))
    second = paired(rna=cells("a", seed=2), atac=cells("ba", "pq", 3))
    for sample, data in enumerate([first, second]):
        data.obs["who"] = [f"{barcode}-{sample}" for barcode in data.obs_names]
        data.obsm["joint"] = np.array([[ord(barcode), sample] for barcode in data.obs_names])
        data.var["long"] = [name * 2 for name in data.var_names]
    assert "Barcodes repeat" in run("repack", save(first, "0.h5mu"), save(second, "1.h5mu"), "out.h5mu")
    found = read("out.h5mu")
    assert list(found["atac"].obs_names) == ["a-0", "b-1", "a-1"]
    assert list(found.obs["who"]) == list(found.obs_names)
    assert list(found.var["long"]) == [name * 2 for name in found.var_names]
    assert found.obsm["joint"].tolist() == [[ord(name[0]), int(name[2])] for name in found.obs_names]
    before, after = (cellpipes.open(data).fetch(range(4)) for data in (["0.h5mu", "1.h5mu"], "out.h5mu"))
    for key in ("rna", "atac"):
        assert_array_equal(before[key].to_dense(), after[key].to_dense())
        assert_array_equal(before[f"{key}_present"], after[f"{key}_present"])


def test_different_cells_with_one_barcode_are_not_merged(run):
    save(paired(axis=1, one=cells("ab"), two=cells("ab", seed=1)), "in.h5mu")
    run("repack", "in.h5mu", "once.h5mu")
    run("repack", "in.h5mu", "in.h5mu", "twice.h5mu")
    assert [len(cellpipes.open(name)) for name in ("once.h5mu", "twice.h5mu")] == [4, 8]
    assert [read(name).shape for name in ("once.h5mu", "twice.h5mu")] == [(4, 4), (8, 4)]


def test_one_modality_takes_the_global_labels_along(run):
    data = paired(atac=cells("abc", "pq"), rna=cells("ca", seed=1))
    data.obs["kind"] = [barcode.upper() for barcode in data.obs_names]
    other = paired(rna=cells("d", kind=["D"]))
    out = run("repack", save(data, "in.h5mu"), "rna.h5ad", "--matrix", "rna")
    assert "atac/X" in out.partition("Left out")[2]
    assert list(read("rna.h5ad").obs["kind"]) == ["C", "A"]
    assert "atac of in.h5mu, the global var and obsm" in run("repack", "rna=in.h5mu", "named.h5ad")
    run("repack", "in.h5mu", save(other, "d.h5mu"), "both.h5ad", "--matrix", "rna")
    assert list(read("both.h5ad").obs["kind"]) == ["C", "A", "D"]


def test_a_layer_can_become_x(run, refusal):
    data = cells()
    data.layers["counts"], data.raw = data.X * 3, cells(genes="uvwxyz")
    out = run("repack", save(data, "in.h5ad"), "out.h5ad", "--matrix", "X=layers/counts")
    assert_array_equal(dense(read("out.h5ad").X), dense(data.X) * 3)
    assert "Left out: X, raw/X." in out
    assert "layers/counts" in refusal("repack", "in.h5ad", "no.h5ad", "--matrix", "layers/count")
    assert "layers/NAME" in refusal("repack", "in.h5ad", "no.h5ad", "--matrix", "counts=X")
    assert "other features" in refusal(
        "repack", "in.h5ad", "no.h5ad", "--matrix=X", "--matrix=layers/r=raw/X"
    )


def _suggested_command(data, **options):
    with pytest.raises(ValueError, match="over the limit") as caught:
        cellpipes.open(data, **options)
    return shlex.split(re.search("`cellpipes (.*?) DST`", str(caught.value))[1])


@pytest.mark.parametrize("path", ["X", "layers/counts"])
def test_the_command_that_the_limit_suggests_works(run, monkeypatch, path):
    data = cells(40, 30)
    expected = dense(data.X)
    if path == "X":
        data.X = data.X.tocsc()
    else:
        data.X, data.layers["counts"] = data.X * 2, data.X.tocsc()
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "100")
    run(*_suggested_command(save(data, "my cells.h5ad"), matrices={"X": path}), "out.h5ad")
    assert_array_equal(
        cellpipes.open("out.h5ad", matrices={"X": path}).fetch(range(40))["X"].to_dense(), expected
    )


def test_the_suggested_command_works_for_mtx(run, monkeypatch):
    data = cells(40, 30)
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "100")
    run(*_suggested_command(save_mtx(data, "sample")), "out.h5mu")
    found = read("out.h5mu")
    assert_array_equal(np.hstack([dense(found["rna"].X), dense(found["atac"].X)]), dense(data.X))


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_memory_does_not_follow_the_matrix(run, monkeypatch, form):
    for module, name in [(elements, "SLAB"), (convert, "BLOCK"), (convert, "BAND")]:
        monkeypatch.setattr(module, name, 20_000)
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "100")
    for n_cells in (2, 1500):  # The first loads the kernels.
        data = cells(n_cells, 1500)
        data.X = data.X.asformat(form)
        save(data, "in.h5ad")
        tracemalloc.start()
        try:
            run("repack", "in.h5ad", "out.h5ad", "--overwrite")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < data.X.nnz * 8 / 3
    assert_same_cells(read("out.h5ad"), data)


def test_modalities_that_differ_by_a_suffix_stay_paired(run):
    rna, protein = cells(["a-1", "b-1"]), cells("cba", "pq", 1)
    run("repack", f"rna={save(rna, 'r.h5ad')}", f"prot={save(protein, 'p.h5ad')}", "out.h5mu")
    found = read("out.h5mu")
    assert (list(found.obs_names), list(found["prot"].obs_names)) == (
        ["a-1", "b-1", "c"],
        ["c", "b-1", "a-1"],
    )
    assert_array_equal(dense(found["prot"].X), dense(protein.X))
    assert cellpipes.open("out.h5mu").present["prot"].all()


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_peaks_are_merged_and_repeats_summed(run, refusal):
    a, b = cells("ab", ["chr1:0-500", "chr1:550-900"]), cells("cd", ["chr1:100-600"], 1)
    sources = save(a, "a.h5ad"), save(b, "b.h5ad")
    for command, *last in [("repack", "out.h5ad"), ("cache", "folder"), ("bench",), ("demo",)]:
        assert re.search(
            "--peaks merge.*--peaks BED.*--fragments", refusal(command, *sources, *last), re.DOTALL
        )
    assert "peaks='merge'" in run("cache", *sources, "folder", "--peaks", "merge").replace('"', "'")
    run("repack", *sources, "out.h5ad", "--peaks", "merge")
    assert list(read("out.h5ad").var_names) == ["chr1:0-900"]
    assert_array_equal(dense(read("out.h5ad").X).ravel(), [*dense(a.X).sum(1), *dense(b.X).ravel()])

    genes = cells("ab", "xyx")
    genes.var["id"] = ["E1", "E2", "E3"]
    assert "no matrix has them" in refusal("repack", save(genes, "g.h5ad"), "sum.h5ad", "--peaks", "merge")
    run("repack", "g.h5ad", "sum.h5ad", "--duplicates", "sum")
    assert_array_equal(dense(read("sum.h5ad").X), dense(genes.X) @ [[1, 0], [0, 1], [1, 0]])
    assert read("sum.h5ad").var["id"].isna().tolist() == [True, False]


def test_fragments_are_counted(run):
    pytest.importorskip("pyarrow")
    cellpipes.simulate.arc("runs", n_cells=40, n_samples=2, n_genes=20, n_peaks=20)
    run("repack", "runs/*/outs", "out.h5mu", "--peaks", "merge", "--fragments")
    found = read("out.h5mu")["atac"]
    lines = pd.concat(
        pd.read_csv(path, sep="\t", comment="#", header=None) for path in Path().glob("runs/*/*/*.gz")
    )
    lines = lines[lines[3].isin(found.obs_names)]
    for peak, total in zip(found.var.itertuples(), dense(found.X).sum(0), strict=True):
        cuts = lines.loc[lines[0] == peak.chrom, [1, 2]].to_numpy()
        assert total == np.count_nonzero((peak.start <= cuts) & (cuts < peak.end))
