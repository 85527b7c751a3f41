"""Files that others wrote give what the reference readers give."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr

import cellpipes
from tests.catalog.samples import quietly, to_array

ANNDATA = [
    "anndata070_lzf.h5ad",
    "citeseq_pbmc10k_dense_lzf_protein_in_obsm.h5ad",
    "multiome_bmmc_atac_csc.h5ad",
    "multiome_bmmc_rna_csc.h5ad",
    "nullable_columns_anndataR_example.h5ad",
    "pbmc68k_legacy_compound_obs_raw.h5ad",
    "pbmc68k_v3.zarr.zip",
]
MUDATA = [
    "abseq_aml_obsmap_2d.h5mu",
    "mudata012_axis0.h5mu",
    "mudata041_axis0_v3.zarr.zip",
    "mudata041_axis1_different_cells.h5mu",
    "multiome_muon_early_no_obsmap.h5mu",
]
TENX = [
    "cellbender_N701.h5",
    "tenx_citeseq_rna_adt.h5",
    "tenx_v2_multiple_genomes.h5",
    "tenx_v3_descending_indices.h5",
    "tenx_v3_mtx",
    "visium_probe.h5",
]
LABELS_ONLY = "dextramer_airr.h5mu"
STARSOLO = "starsolo"
SOMA_ARCHIVE = "soma_pbmc_small.tar.gz"
NO_X = "snapatac2_no_X_fragments_in_obsm.h5ad"


def open_group(path):
    if path.suffix == ".zip":
        return zarr.open_group(zarr.storage.ZipStore(path, mode="r"), mode="r", use_consolidated=False)
    return h5py.File(path)


def matrices_of(adata):
    found = {"X": adata.X} | {f"layers/{key}": adata.layers[key] for key in adata.layers if key}
    found |= {} if adata.raw is None else {"raw/X": adata.raw.X}
    # The one DataFrame among these files holds labels.
    return found | {f"obsm/{key}": value for key, value in adata.obsm.items() if key != "df"}


def assert_labels(cells, batch, key, expected):
    """Compare a column of a batch of all cells with a Series in the same order."""
    if expected.dtype.kind in "biuf":
        np.testing.assert_array_equal(np.float32(batch[key]), expected.to_numpy("f4", na_value=np.nan), key)
    else:
        expected = pd.Categorical(expected)
        assert list(cells.categories[key]) == list(expected.categories), key
        np.testing.assert_array_equal(batch[key], expected.codes, key)


def assert_equal(data, adata, modality=None):
    prefix, column_prefix = (f"{modality}/", f"{modality}:") if modality else ("", "")
    matrices = matrices_of(adata)
    cells = cellpipes.open(
        data,
        matrices={path: prefix + path for path in matrices},
        obs={f"obs {name}": column_prefix + name for name in adata.obs},
    )
    positions = cells.obs.index.get_indexer(adata.obs_names)
    assert (positions >= 0).all()
    batch = cells.fetch(positions)
    for path, matrix in matrices.items():
        found = batch[path].to_scipy() if isinstance(batch[path], cellpipes.CSR) else batch[path]
        np.testing.assert_array_equal(np.float32(to_array(found)), np.float32(to_array(matrix)), path)
        if modality:
            np.testing.assert_array_equal(cells.present[path], cells.obs.index.isin(adata.obs_names))
    for name in adata.obs:
        assert_labels(cells, batch, f"obs {name}", adata.obs[name])
    assert list(cells.var["X"].index) == list(adata.var_names)
    if adata.raw is not None:
        assert list(cells.var["raw/X"].index) == list(adata.raw.var_names)
    return cells


def assert_same_table(found, expected):
    pd.testing.assert_frame_equal(
        found[expected.columns].astype(object),
        expected.astype(object),
        check_index_type=False,
        check_column_type=False,
    )


@pytest.mark.parametrize("name", ANNDATA)
def test_anndata(shared_data, name):
    path = shared_data / name
    if path.suffix == ".zip":  # Without uns, whose types only the newest zarr reads.
        root = open_group(path)
        adata = ad.AnnData(
            **{key: ad.io.read_elem(root[key]) for key in ("X", "obs", "var", "layers", "obsm")}
        )
    else:
        adata = quietly(ad.read_h5ad, path)
    cells = assert_equal(path, adata)
    assert list(cells.obs.index) == list(adata.obs_names)
    assert_same_table(cells.var["X"], adata.var)


@pytest.mark.parametrize("name", MUDATA)
def test_mudata(shared_data, name):
    # Part by part, since mudata 0.4 cannot open the oldest of these.
    root = open_group(shared_data / name)
    obs = quietly(ad.io.read_elem, root["obs"])
    for key in root["mod"]:
        parts = quietly(ad.io.read_elem, root[f"mod/{key}"])
        adata = parts if isinstance(parts, ad.AnnData) else quietly(ad.AnnData, **parts)
        assert_same_table(assert_equal(shared_data / name, adata, key).var["X"], adata.var)
    cells = cellpipes.open(shared_data / name, obs=list(obs))
    assert list(cells.var) == list(root["mod"].attrs.get("mod-order", root["mod"]))
    assert list(cells.obs.index) == list(obs.index)
    for column in obs:
        assert_labels(cells, cells.fetch(np.arange(len(obs))), column, obs[column])


@pytest.mark.parametrize("name", TENX)
def test_cell_ranger(shared_data, name):
    scanpy = pytest.importorskip("scanpy")
    path = shared_data / name
    if "genomes" in name:
        expected = {
            key: quietly(scanpy.read_10x_h5, path, genome=key) for key in ("another_genome", "hg19_chr21")
        }
    else:
        reader, options = (
            (scanpy.read_10x_mtx, {"make_unique": False}) if path.is_dir() else (scanpy.read_10x_h5, {})
        )
        whole = quietly(reader, path, gex_only=False, **options)
        types = {"Gene Expression": "rna", "Antibody Capture": "prot"}
        kinds = whole.var["feature_types"]
        expected = {types[kind]: whole[:, (kinds == kind).to_numpy()] for kind in kinds.unique()}
    assert list(cellpipes.open(path).var) == list(expected)
    for key, adata in expected.items():
        assert_same_table(assert_equal(path, adata, key).var["X"], adata.var)


def test_two_files_of_one_multiome(shared_data):
    paths = {key: shared_data / f"multiome_bmmc_{key}_csc.h5ad" for key in ("rna", "atac")}
    for key, path in paths.items():
        adata = quietly(ad.read_h5ad, path)
        assert_equal(paths, adata, key)
    cells = cellpipes.open(paths, obs="cell_type")
    assert_labels(cells, cells.fetch(np.arange(500)), "cell_type", adata.obs["cell_type"])


def test_no_matrix(shared_data):
    with pytest.raises(KeyError, match=rf"{NO_X} has no X.*'obsm/fragment_single'"):
        cellpipes.open(shared_data / NO_X)


def test_a_modality_with_labels_only(shared_data):
    root = open_group(shared_data / LABELS_ONLY)
    counts, labels = (ad.io.read_elem(root[path]) for path in ("mod/gex/X", "mod/airr/obs"))
    cells = cellpipes.open(shared_data / LABELS_ONLY, obs=list(labels))
    (batch,) = cells.batch(len(cells))
    assert list(cells.var) == ["gex"]
    np.testing.assert_array_equal(batch["gex"], counts)
    for name in labels:
        assert_labels(cells, batch, name, labels.rename(index=str).loc[cells.obs.index, name])


def test_starsolo(shared_data):
    folder = shared_data / STARSOLO / "Gene/filtered"
    cells = cellpipes.open(folder)
    (batch,) = cells.batch(len(cells))
    assert (batch["rna"].to_scipy() != scipy.io.mmread(folder / "matrix.mtx").T).nnz == 0
    genes = pd.read_csv(folder / "genes.tsv", sep="\t", header=None, keep_default_na=False)
    assert list(cells.var["rna"].index) == list(genes[1])


def test_an_archive_is_refused(shared_data):
    with pytest.raises(ValueError, match="These are read"):
        cellpipes.open(shared_data / SOMA_ARCHIVE)
