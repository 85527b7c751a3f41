"""Small simulated inputs, and plain ways to read what `cellpipes.open` returns."""

import gzip
import warnings

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

import cellpipes

ad.settings.allow_write_nullable_strings = True


def quietly(function, *arguments, **options):
    """Call a reference library, whose warnings are not under test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*arguments, **options)


def counts(n_rows, n_columns, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.integers(1, 99, (n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.6)).astype("f4")


def make(barcodes="abcd", genes="wxyz", *, seed=0, form=sp.csr_matrix, var=None, **obs):
    return quietly(
        ad.AnnData,
        form(counts(len(barcodes), len(genes), seed)),
        obs=pd.DataFrame(obs, index=pd.Index(list(barcodes), dtype=object)),
        var=pd.DataFrame(var, index=pd.Index(list(genes), dtype=object)),
    )


def multi(axis=0, **modalities):
    return quietly(mudata.MuData, modalities, axis=axis)


def save(data, path):
    quietly(data.write_zarr if path.suffix == ".zarr" else data.write, path)
    return path


def rewrite(path, member, values=None, **options):
    """Replace a dataset of an HDF5 file, keeping its attributes."""
    with h5py.File(path, "r+") as file:
        attributes = dict(file[member].attrs) if isinstance(file[member], h5py.Dataset) else {}
        del file[member]
        file.create_dataset(member, data=values, **options).attrs.update(attributes)


def to_array(matrix):
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def fetch_all(cells):
    return cells.fetch(np.arange(len(cells)))


def read(cells, key="X"):
    """Return a whole matrix as an array, after checking that a shuffled epoch gives the same rows."""

    def dense(batch):
        return (
            batch[key].to_scipy().toarray() if isinstance(batch[key], cellpipes.CSR) else batch[key].numpy()
        )

    found = dense(fetch_all(cells))
    assert found.shape == (len(cells), len(cells.var[key]))
    (shuffled,) = cells.shuffle(seed=0).batch(len(cells))
    np.testing.assert_array_equal(dense(shuffled), found[cells.positions(shuffled["index"])], strict=True)
    return found


def table(cells, key="X"):
    """Return a matrix with its barcodes and features."""
    return pd.DataFrame(read(cells, key), cells.obs.index, cells.var[key].index)


def column(cells, key):
    """Return an obs column or a presence mask as batches hold it."""
    return fetch_all(cells)[key].numpy()


def labels(cells, key):
    return [None if code < 0 else cells.categories[key][code] for code in column(cells, key)]


def presence_masks(cells):
    """Return the presence masks that batches carry, by matrix."""
    batch = fetch_all(cells)
    masks = {key.removesuffix("_present"): batch[key].tolist() for key in batch if key.endswith("_present")}
    assert masks == {key: cells.present[key].tolist() for key in masks}
    return masks


def fingerprint(cells):
    """Return what a checkpoint records of the barcodes and matrices."""
    with cells.batch().loader() as loader:
        identity = loader.state_dict()["identity"]
    return {key: text for key, text in identity.items() if key.startswith(("barcodes", "matrix "))}


def assert_holds(cells, key, adata):
    """Check by barcode that the matrix is `adata.X`, with zeros for other cells."""
    found = table(cells, key)
    assert set(adata.obs_names) <= set(found.index)
    assert list(found.columns) == list(adata.var_names)
    expected = pd.DataFrame(to_array(adata.X), adata.obs_names).reindex(found.index, fill_value=0)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(cells.present[key], found.index.isin(adata.obs_names))
    if masks := presence_masks(cells):
        np.testing.assert_array_equal(masks[key], found.index.isin(adata.obs_names))


TENX_BARCODES = ["AAAC-1", "AAAG-1", "AACT-1", "NA"]
TENX_FEATURES = [
    ("E1", "CD3", "Gene Expression"),
    ("P1", "CD3", "Antibody Capture"),
    ("E2", "NA", "Gene Expression"),
    ("chr1:5-9", "chr1:5-9", "Peaks"),
    ("G1", "guide é", "CRISPR Guide Capture"),
    ("E3", "CD3", "Gene Expression"),
]
TENX_COUNTS = counts(4, 6, seed=5).astype(np.int32)


def write_tenx_group(group, values):
    """Write as Cell Ranger 3 does, with each cell's features in descending order."""
    matrix = sp.csr_matrix(values[:, ::-1])
    group["data"], group["indptr"] = matrix.data, matrix.indptr.astype(np.int64)
    group["indices"] = values.shape[1] - 1 - matrix.indices.astype(np.int64)
    group["shape"] = np.array(values.shape[::-1], np.int32)
    group["barcodes"] = np.array(TENX_BARCODES, "S")


def write_tenx_h5(path, columns=range(6)):
    with h5py.File(path, "w") as file:
        write_tenx_group(file.create_group("matrix"), TENX_COUNTS[:, columns])
        for i, member in enumerate(["id", "name", "feature_type"]):
            file[f"matrix/features/{member}"] = np.array([TENX_FEATURES[j][i].encode() for j in columns])
        file["matrix/features/_all_tag_keys"] = np.array([b"genome"])
    return path


def write_mtx(folder, *, prefix="", zipped=False, features="features.tsv", fields=3, spell=str.encode):
    folder.mkdir(exist_ok=True)
    matrix = folder / f"{prefix}matrix.mtx"
    scipy.io.mmwrite(matrix, sp.coo_matrix(TENX_COUNTS.T))
    texts = {
        "matrix.mtx": matrix.read_bytes(),
        "barcodes.tsv": spell("".join(f"{barcode}\n" for barcode in TENX_BARCODES)),
        features: spell("".join("\t".join(row[:fields]) + "\n" for row in TENX_FEATURES)),
    }
    matrix.unlink()
    for name, text in texts.items():
        (folder / f"{prefix}{name}{'.gz' * zipped}").write_bytes(gzip.compress(text) if zipped else text)
    return folder
