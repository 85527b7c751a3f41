import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest

import cellpipes
from tests.catalog import samples
from tests.catalog.samples import make, multi, read, rewrite, save


@pytest.fixture
def path(tmp_path):
    adata = make("abc", form=np.asarray, cell_type=pd.Categorical(list("BTB")), n=[1, 2, 3])
    adata.layers["counts"] = adata.X
    return save(adata, tmp_path / "a.h5ad")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"matrices": "layers/count"}, KeyError, r"a.h5ad has no layers/count.*'X', 'layers/counts'"),
        ({"matrices": "layers"}, KeyError, "has no layers"),
        ({"matrices": "raw/X"}, KeyError, "has no raw/X"),
        ({"matrices": "obs/n"}, KeyError, "obs/n of .*a.h5ad cannot be .*obs= reads"),
        ({"matrices": [1]}, TypeError, "matrices= takes"),
        ({"obs": "celltype"}, KeyError, r"'celltype' in .*a.h5ad. Did you mean 'cell_type'.*'n'"),
        ({"obs": {"index": "n"}}, ValueError, "collide: 'index'"),
        ({"obs": {"X": "n"}}, ValueError, "collide: 'X'"),
        ({"obs": "n", "source": "n"}, ValueError, "collide: 'n'"),
        ({"source": True}, TypeError, "source="),
        ({"join": "left"}, ValueError, "inner"),
        ({"unknown": "drop"}, ValueError, "missing"),
        ({"var_names": "ids"}, KeyError, "a.h5ad:var has no column 'ids'"),
        ({"var_names": ["w", "x"]}, ValueError, "use .select"),
        ({"categories": {"kind": ["B"]}}, KeyError, "'kind', which is not a column"),
        ({"categories": ["B"]}, TypeError, "maps columns to labels"),
    ],
)
def test_bad_options(path, options, error, message):
    with pytest.raises(error, match=message):
        cellpipes.open(path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrices": "prot/X"}, r"no modality 'prot'.*'rna', 'atac'"),
        ({"matrices": "X"}, "'rna/X', 'atac/X'"),
        ({"matrices": "rna/layers/counts"}, "a.h5mu:mod/rna has no layers/counts"),
        ({"obs": "atac:n"}, r"'atac:n'.*'rna:n'"),
        ({"obs": {"rna_present": "n"}}, "collide: 'rna_present'"),
    ],
)
def test_bad_options_with_modalities(tmp_path, options, message):
    path = save(multi(rna=make("a", n=[1]), atac=make("a", "p")), tmp_path / "a.h5mu")
    with pytest.raises((KeyError, ValueError), match=message):
        cellpipes.open(path, **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        ({}, "no modality"),
        (None, "Cannot open a NoneType"),
        (np.ones((2, 2)), "Wrap a bare matrix"),
        ([[make()]], "flat list"),
        ({"a.h5ad"}, "sorted"),
        ({"rna": [make()]}, "list of dicts"),
        ({1: make()}, "cannot be 1"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cellpipes.open(data)


def test_missing_foreign_and_truncated_files(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.h5ad"):
        cellpipes.open([path, tmp_path / "gone.h5ad"])
    with pytest.raises(ValueError, match="give a list"):
        cellpipes.open(tmp_path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(OSError, match=r"a\.h5ad.*truncated"):
        cellpipes.open(path)
    path.write_text("a,b\n")
    with pytest.raises(ValueError, match=r"a\.h5ad is not in a known format"):
        cellpipes.open(path)
    with h5py.File(path, "w") as other:
        other.update({"matrix": np.ones((2, 2)), "cells/id": [1, 2]})
    with pytest.raises(ValueError, match=r"a\.h5ad has no obs.*'cells', 'matrix'"):
        cellpipes.open(path)


@pytest.mark.parametrize("null", [False, True])
def test_no_x_lists_what_there_is(path, null):
    with h5py.File(path, "r+") as file:
        del file["X"]
        if null:
            ad.io.write_elem(file, "X", None)
    with pytest.raises(KeyError, match=r"a\.h5ad has no X.*from: 'layers/counts'"):
        cellpipes.open(path)
    assert len(cellpipes.open(path, matrices="layers/counts")) == 3


@pytest.mark.parametrize(
    ("member", "values", "message"),
    [
        ("X", np.ones((4, 3)), r"a.h5ad:X has shape \(4, 3\), but .*3 cells.*4 features.*transposed"),
        ("X", np.ones((3, 5)), r"a.h5ad:X has shape \(3, 5\)"),
        ("obs/_index", np.array([b"a"]), "a.h5ad:obs lists 1 cells"),
        ("obs/n", [1, 2], "a.h5ad:obs/n has length 2"),
        ("obs/n", np.ones((3, 2)), "a.h5ad:obs/n has shape"),
        ("obs/cell_type/codes", [0, 1], "a.h5ad:obs/cell_type has length 2"),
        ("obs/cell_type/codes", [0, 1, 2], "a.h5ad:obs/cell_type has codes from 0 to 2"),
        ("obs/cell_type/categories", np.array([b"B", b"B"]), "a.h5ad:obs/cell_type"),
    ],
)
def test_parts_that_disagree(path, member, values, message):
    rewrite(path, member, values)
    with pytest.raises(ValueError, match=message):
        cellpipes.open(path, obs=["n", "cell_type"])


@pytest.mark.parametrize("length", [10**8, 10**14])
@pytest.mark.parametrize("member", ["obs/_index", "mod/rna/var/_index", "mod/rna/obs/kind/categories"])
def test_an_absurd_size(tmp_path, member, length):
    path = save(multi(rna=make("ab", kind=pd.Categorical(["B", "T"]))), tmp_path / "a.h5mu")
    rewrite(path, member, shape=(length,), dtype="S8", chunks=(1000,))
    with pytest.raises(ValueError, match=rf"a.h5mu:{member.rpartition('/')[0]} (claims|lists) 1"):
        cellpipes.open(path, obs="rna:kind")


@pytest.mark.parametrize(("member", "name"), [("X", "X"), ("obs/n", "obs/n")])
def test_a_corrupt_chunk(path, member, name):
    with h5py.File(path) as file:
        values = file[member][()]
    rewrite(path, member, values, compression="gzip")
    with h5py.File(path, "r+") as file:
        file[member].id.write_direct_chunk((0,) * values.ndim, b"not gzip")
    with pytest.raises((OSError, ValueError), match=f"a.h5ad:{name}"):
        read(cellpipes.open([path, path], obs="n"))


def test_a_string_of_an_absurd_length(path):
    with h5py.File(path, "r+") as file:
        del file["obs/_index"]
        file["obs/_index"] = ["a", "b", "c"]
        start = file["obs/_index"].id.get_offset()
    with path.open("r+b") as file:
        file.seek(start + 16)
        file.write(b"\xff" * 4)
    with pytest.raises(OSError, match=r"a\.h5ad is corrupt: /obs/_index claims a string longer"):
        len(cellpipes.open(path).obs)


def test_a_layer_that_one_file_lacks_is_not_zeros(path):
    with pytest.raises(KeyError, match="AnnData 1 has no layers/counts"):
        cellpipes.open([path, make()], matrices="layers/counts")


def test_barcodes_are_not_reloaded_from_a_replaced_file(path, tmp_path):
    cells = cellpipes.open(path)
    save(make("cba"), tmp_path / "b.h5ad").replace(path)
    with pytest.raises(OSError, match=r"a\.h5ad has changed"):
        len(cells.obs)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("barcodes.tsv", None, "no barcodes.tsv"),
        ("features.tsv", None, "no features.tsv or genes.tsv"),
        ("barcodes.tsv", "a\nb\n", "barcodes.tsv lists 2 cells"),
        ("features.tsv", "a\ta\tPeaks\nb\tb\tCustom\n", "features.tsv lists 2 features"),
        ("features.tsv", "a\ta\tPeaks\nb\tb\n", "feature 2, 'b', has no type"),
    ],
)
def test_a_bad_mtx_folder(tmp_path, name, text, message):
    file = samples.write_mtx(tmp_path) / name
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        cellpipes.open(tmp_path)


@pytest.mark.parametrize(
    "element", ["obsp/graph", "varm/loadings", "raw/varm/loadings", "varp/graph", "uns/table"]
)
def test_a_part_that_is_no_matrix_of_cells_is_not_called_missing(tmp_path, element):
    adata = make()
    adata.obsp["graph"] = adata.varp["graph"] = adata.varm["loadings"] = adata.uns["table"] = np.eye(4)
    adata.raw = adata
    plain, paired = (
        save(adata, tmp_path / "a.h5ad"),
        save(multi(rna=adata, b=make(genes="p")), tmp_path / "b.h5mu"),
    )
    attempts = [(adata, element), (plain, element), (paired, f"rna/{element}")]
    for data, name in attempts + [(paired, element)] * (not element.startswith("raw")):
        with pytest.raises(KeyError, match=f"{element} of .* cannot be a batch's matrix.*obsm/NAME"):
            cellpipes.open(data, matrices=name)
