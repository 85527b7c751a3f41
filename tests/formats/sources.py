"""What must work on a source of any format, checked against the AnnData that it stands for."""

import json

import anndata as ad
import numpy as np
import scipy.sparse as sp

import cellpipes
from cellpipes._cli import main


def dense(values):
    return values.toarray() if sp.issparse(values) else np.asarray(values)


def assert_epoch(pipe, key, expected, **options):
    """Check that an epoch has each cell once, with its values, and return its order."""
    with pipe.densify().loader(**options) as loader:
        batches = [(batch["index"].numpy(), batch[key].numpy()) for batch in loader]
    order, values = (np.concatenate(part) for part in zip(*batches, strict=True))
    np.testing.assert_array_equal(np.sort(order), np.arange(expected.shape[0]))
    np.testing.assert_array_equal(values, dense(expected)[order])
    return order


def state_after(pipe, steps):
    with pipe.loader() as loader:
        for _ in zip(range(steps), loader, strict=False):
            pass
        return json.loads(json.dumps(loader.state_dict()))


def check_shuffle_and_resume(source, key, data):
    def pipe():
        return cellpipes.open(source).shuffle(seed=1, block=4, window=32).batch(8)

    order = assert_epoch(pipe(), key, data.X)
    assert (np.diff(order) < 0).any()
    with pipe().densify().loader() as loader:
        loader.load_state_dict(state_after(pipe().densify(), 3))
        rest = np.concatenate([batch[key] for batch in loader])
    np.testing.assert_array_equal(rest, dense(data.X)[order[24:]])


def check_stack_with_h5ad(source, key, data, folder):
    other = ad.AnnData(dense(data.X)[:5, :0:-1], var=data.var.iloc[:0:-1, :0])
    other.write_h5ad(folder / "other.h5ad")
    cells = cellpipes.open([source, folder / "other.h5ad", source], join="inner")
    values = dense(data.X)[:, 1:]
    assert_epoch(cells.shuffle(seed=0).batch(50), key, np.vstack([values, values[:5], values]))


def check_cache(source, key, data, folder):
    assert_epoch(cellpipes.open(source).cache().shuffle(seed=0).batch(50), key, data.X)
    written = []
    for _ in range(2):
        assert_epoch(cellpipes.open(source).cache(folder).shuffle(seed=0).batch(50), key, data.X)
        written.append({path: path.stat().st_ino for path in folder.rglob("*")})
    assert written[0] == written[1]


def check_statistics(source, key, data):
    cells, values = cellpipes.open(source), dense(data.X).astype(np.float64)
    np.testing.assert_allclose(cells.qc(key)["total_counts"], values.sum(1), rtol=1e-6)
    np.testing.assert_allclose(cells.batch(50).statistics(key)["var"], values.var(0, ddof=1), rtol=1e-6)
    assert list(cells.highly_variable(key, 5)) == list(cellpipes.open(data).highly_variable("X", 5))


def inspected(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)
