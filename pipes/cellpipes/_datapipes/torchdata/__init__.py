"""The base classes of `Loader` and `ReadingService`: torchdata's, or from its 0.10 on, plain ones."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

HAS_DATALOADER2 = bool(find_spec("torchdata") and find_spec("torchdata.dataloader2"))

if HAS_DATALOADER2 and not TYPE_CHECKING:
    from cellpipes._datapipes.torchdata.dataloader2 import LoaderBase, ServiceBase, is_dispatcher
else:
    from cellpipes._datapipes.torchdata.plain import LoaderBase, ServiceBase, is_dispatcher

__all__ = ["HAS_DATALOADER2", "LoaderBase", "ServiceBase", "is_dispatcher"]
