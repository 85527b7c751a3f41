"""Small files for the commands, and comparisons with what anndata reads."""

import warnings
from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

anndata.settings.allow_write_nullable_strings = True

PUBLIC_FILES = [
    "abseq_aml_obsmap_2d.h5mu",
    "anndata070_lzf.h5ad",
    "citeseq_pbmc10k_dense_lzf_protein_in_obsm.h5ad",
    "mudata012_axis0.h5mu",
    "mudata041_axis0_v3.zarr.zip",
    "mudata041_axis1_different_cells.h5mu",
    "multiome_bmmc_atac_csc.h5ad",
    "multiome_bmmc_rna_csc.h5ad",
    "multiome_muon_early_no_obsmap.h5mu",
    "nullable_columns_anndataR_example.h5ad",
    "pbmc68k_legacy_compound_obs_raw.h5ad",
    "pbmc68k_v3.zarr.zip",
    "snapatac2_no_X_fragments_in_obsm.h5ad",
    "tenx_citeseq_rna_adt.h5",
    "tenx_v2_multiple_genomes.h5",
    "tenx_v3_descending_indices.h5",
    "tenx_v3_mtx",
]


def cells(barcodes="abcdef", genes="wxyz", seed=0, **obs):
    """Counts with a cell for each barcode. A number stands for that many names."""
    barcodes, genes = (
        [f"n{i}" for i in range(n)] if isinstance(n, int) else list(n) for n in (barcodes, genes)
    )
    counts = np.random.default_rng(seed).poisson(1.5, (len(barcodes), len(genes))).astype(np.float32)
    return anndata.AnnData(
        scipy.sparse.csr_matrix(counts), pd.DataFrame(obs, index=barcodes), pd.DataFrame(index=genes)
    )


def paired(axis=0, **modalities):
    with warnings.catch_warnings(action="ignore"):
        return mudata.MuData(modalities, axis=axis)


def save(data, name, **options):
    with warnings.catch_warnings(action="ignore"):
        data.write(name, **options)
    return name


def save_mtx(data, folder, prefix=""):
    """Write two genes, and the other features as peaks."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", data.X.T.astype(np.int64))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(data.obs_names))
    kinds = ["Gene Expression"] * 2 + ["Peaks"] * (data.n_vars - 2)
    lines = [f"id_{name}\t{name}\t{kind}" for name, kind in zip(data.var_names, kinds, strict=True)]
    (folder / f"{prefix}features.tsv").write_text("\n".join(lines))
    return folder


def read(path):
    with warnings.catch_warnings(action="ignore"):
        return mudata.read_h5mu(path) if str(path).endswith(".h5mu") else anndata.read_h5ad(path)


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def listed(column):
    return [None if pd.isna(value) else value for value in column]


def assert_same_table(found, expected):
    assert list(found.index) == list(expected.index)
    assert list(found.columns) == list(expected.columns)
    for name, column in expected.items():
        assert listed(found[name]) == listed(column), name
        if column.dtype == "category":
            assert list(found[name].cat.categories) == list(column.cat.categories)
            assert found[name].cat.ordered == column.cat.ordered


def assert_same_cells(found, expected):
    assert_same_table(found.obs, expected.obs)
    assert_same_table(found.var, expected.var)
    matrices = [(found.layers[key], layer) for key, layer in expected.layers.items()]
    if expected.X is not None:
        matrices.append((found.X, expected.X))
    if expected.raw is not None:
        assert_same_table(found.raw.var, expected.raw.var)
        matrices.append((found.raw.X, expected.raw.X))
    for ours, theirs in matrices:
        assert (ours.format, ours.dtype) == ("csr", theirs.dtype)
        assert ours.has_canonical_format
        np.testing.assert_array_equal(dense(ours), dense(theirs))
