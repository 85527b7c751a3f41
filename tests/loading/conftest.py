import anndata
import pytest

import cellpipes
from tests.loading.data import counts, slow, wide_counts


@pytest.fixture(scope="session")
def small():
    return counts(103)


@pytest.fixture(scope="session")
def wide():
    return wide_counts()


@pytest.fixture(scope="session")
def files(wide, tmp_path_factory):
    """`wide` as a plain, a compressed and a compressed dense h5ad."""
    folder = tmp_path_factory.mktemp("files")
    paths = {name: folder / f"{name}.h5ad" for name in ("plain", "gzip", "dense")}
    wide.write_h5ad(paths["plain"])
    wide.write_h5ad(paths["gzip"], compression="gzip", compression_opts=1)
    dense = anndata.AnnData(wide.X.toarray(), obs=wide.obs, var=wide.var)
    dense.write_h5ad(paths["dense"], compression="lzf")
    for source in (wide, *paths.values()):  # Forked workers then inherit the compiled kernels.
        pipe = cellpipes.open(source).shuffle(0).batch(500)
        list(pipe), list(pipe.densify()), list(pipe.map(lambda batch: batch).densify())
    return paths


@pytest.fixture(params=["memory", slow("plain"), "gzip", slow("dense")])
def source(request, wide, files):
    return files.get(request.param, wide)


@pytest.fixture(params=[0, 2])
def workers(request):
    return request.param
