"""Small atlases, written with pyarrow alone from a dense matrix that the tests compare with."""

import numpy as np
import pandas as pd
import pytest

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

N_GENES = 40


def counts(n_cells, seed=0):
    """Rows that get several times as long from first to last, with some empty."""
    random = np.random.default_rng(seed)
    values = random.poisson(np.linspace(0.05, 1.5, n_cells)[:, None], (n_cells, N_GENES)).astype(np.float32)
    values[::17] = 0
    return values


def as_lists(values, tokens, *, marked=False, seed=0):
    """Return each cell's tokens and values, unsorted."""
    random = np.random.default_rng(seed)
    columns = [random.permutation(np.flatnonzero(row)) for row in values]
    return (
        [[1] * marked + np.asarray(tokens)[own].tolist() for own in columns],
        [[-2.0] * marked + row[own].tolist() for row, own in zip(values, columns, strict=True)],
    )


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_tahoe(folder, values, n_files=4, group_rows=16, **options):
    """The table of genes is in another order than their tokens."""
    tokens = np.random.default_rng(1).permutation(N_GENES) + 3
    names = [f"G{i}" for i in range(N_GENES)]
    genes = {"gene_symbol": names, "ensembl_id": [f"E{name}" for name in names], "token_id": tokens}
    write(folder / "metadata" / "gene_metadata.parquet", genes)
    write(folder / "metadata" / "obs_metadata.parquet", {"BARCODE_SUB_LIB_ID": ["other"]})
    write(folder / "metadata" / "pseudobulk_differential_expression" / "a.parquet", {"padj": [0.5]})
    for number, rows in enumerate(np.array_split(np.arange(len(values)), n_files)):
        features, numbers = as_lists(values[rows], tokens, marked=True)
        columns = {
            "genes": pa.array(features, pa.list_(pa.int64())),
            "expressions": pa.array(numbers, pa.list_(pa.float32())),
            "drug": [f"drug {row % 3} " for row in rows],
            "BARCODE_SUB_LIB_ID": [f"c{row}" for row in rows],
            "plate": [f"plate{number + 1}"] * len(rows),
        }
        path = folder / "data" / f"train-{number:05}-of-{n_files:05}.parquet"
        write(path, columns, row_group_size=group_rows, **options)
    return folder


def write_orion(folder, values, *, marked=False):
    """Batch 10 follows batch 2, and two genes share a name."""
    genes = pd.DataFrame({"ensembl_id": [f"E{i}" for i in range(N_GENES)], "gene_name": "same"})
    write(folder / "metadata" / "gene_metadata.parquet", genes.assign(gene_token_id=range(N_GENES)))
    for batch, rows in zip((2, 10), np.array_split(np.arange(len(values)), 2), strict=True):
        features, numbers = as_lists(values[rows], range(N_GENES), marked=marked)
        columns = {"gene_token_id": features, "gene_expression": numbers, "pass_guide_filter": rows % 2}
        columns["cell_barcode"] = [f"c{row}" for row in rows]
        write(folder / "data" / f"HCT116_Batch{batch}.parquet", columns)
    return folder


def check_batches(batches, values):
    """Compare dense batches with their rows, and return the rows in order."""
    seen = []
    for batch in batches:
        np.testing.assert_array_equal(batch["X"], values[batch["index"].numpy()])
        seen += batch["index"].tolist()
    return seen


def read_all(cells):
    (batch,) = cells.batch(len(cells)).densify()
    return batch["X"].numpy()
