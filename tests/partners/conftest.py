import pytest

from tests.partners.samples import make_screen
from tests.stages.conftest import device, packed_device  # noqa: F401


@pytest.fixture(scope="session")
def screen():
    return make_screen()


@pytest.fixture(scope="session")
def files(screen, tmp_path_factory):
    """`screen` in several stores."""
    folder = tmp_path_factory.mktemp("screen")
    paths = {name: folder / f"{name}.h5ad" for name in ("plain", "gzip")} | {"zarr": folder / "screen.zarr"}
    screen.write_h5ad(paths["plain"])
    screen.write_h5ad(paths["gzip"], compression="gzip")
    screen.write_zarr(paths["zarr"])
    return paths


@pytest.fixture(params=["memory", "plain", "gzip", pytest.param("zarr", marks=pytest.mark.slow)])
def source(request, screen, files):
    return files.get(request.param, screen)
