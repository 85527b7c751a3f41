"""Lists that are long enough to be opened without h5py, and to have their CSC matrices streamed."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

LONG = 33
GENES = [f"ENSG{i:011d}" for i in range(40)]


def sample(number, n_cells=12, *, genes=GENES, layout="csr", dtype=np.float32):
    """Return simulated counts with the obs and var of a scBaseCount file."""
    random = np.random.default_rng(number)
    values = random.poisson(0.4, (n_cells, len(genes))).astype(dtype)
    obs = pd.DataFrame(
        {
            "umis": values.sum(axis=1, dtype=np.float64),
            "passes": random.random(n_cells) < 0.5,
            "accession": pd.Categorical([f"SRX{number}"] * n_cells),
            "note": [f"célula {i}" * (i % 3) + str(i) for i in range(n_cells)],
        },
        index=[f"{number}-{i}" for i in range(n_cells)],
    )
    var = pd.DataFrame({"symbol": [name.lower() for name in genes]}, index=list(genes))
    matrix = {"csr": sp.csr_matrix, "csc": sp.csc_matrix, "dense": np.asarray}[layout](values)
    return anndata.AnnData(matrix, obs=obs, var=var)


def write(data, path, **options):
    data.write_h5ad(path, **options)
    return path


def replace(file, path, values, **options):
    attributes = dict(file[path].attrs)
    del file[path]
    file.create_dataset(path, data=values, **options).attrs.update(attributes)


def dense(data):
    return data.X.toarray() if sp.issparse(data.X) else data.X


def read_all(cells, key="X"):
    return cells.fetch(np.arange(len(cells)))[key].to_dense().numpy()
