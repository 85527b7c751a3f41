from tests.formats.internals import short_pauses
from tests.formats.servers import web
from tests.stages.conftest import packed_device

__all__ = ["packed_device", "short_pauses", "web"]
