import pytest

from tests.formats.internals import short_pauses
from tests.formats.servers import closed_port, other_web, web
from tests.formats.storages import stored

__all__ = ["closed_port", "other_web", "short_pauses", "stored", "web"]


@pytest.fixture(params=["local", "web", pytest.param("s3", marks=pytest.mark.slow)])
def publish(request):
    if request.param == "local":
        return str
    return (
        request.getfixturevalue("web").url if request.param == "web" else request.getfixturevalue("s3").upload
    )
