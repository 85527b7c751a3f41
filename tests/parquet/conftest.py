from tests.formats.internals import short_pauses
from tests.formats.servers import s3, web
from tests.stages.conftest import packed_device

__all__ = ["packed_device", "s3", "short_pauses", "web"]
