import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cellpipes._storage import release_files
from tests.storage.files import assert_reads, counts, open_matrix, write_hdf5, write_zarr, zipped

VALUES = counts((6, 5))


def open_under(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def test_nothing_stays_open(tmp_path):
    folder = write_zarr(tmp_path / "z", VALUES)
    matrices = [open_matrix(path) for path in (write_hdf5(tmp_path / "h", VALUES), folder, zipped(folder))]
    assert open_under(tmp_path) == []
    for matrix in matrices:
        assert_reads(matrix, VALUES)
    assert open_under(tmp_path)
    release_files()
    assert open_under(tmp_path) == []


@pytest.mark.parametrize("files", [300, pytest.param(1000, marks=pytest.mark.slow)])
def test_more_files_than_descriptors(tmp_path, files):
    first = write_hdf5(tmp_path / "first", VALUES, "dense")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        matrices = [open_matrix(shutil.copy(first, tmp_path / str(i))) for i in range(files)]

        def read(i):
            assert_reads(matrices[i % files], VALUES)
            if i % 500 == 499:
                release_files()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(read, range(2 * files)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        release_files()
