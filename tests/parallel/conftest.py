import pytest

from cellpipes._plan import profile
from tests.parallel import jobs


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    jobs.write_files(folder)
    return folder


@pytest.fixture(scope="package")
def alone(files):
    """The results of one process."""
    return jobs.results(files)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(profile, "_PART_BYTES", jobs.CACHE_PART_BYTES)
