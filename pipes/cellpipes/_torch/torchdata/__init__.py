"""The base classes of `Loader` and `ReadingService`: torchdata's, or from its 0.10 on, plain ones."""

from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING

# `find_spec("torchdata.dataloader2")` would import torchdata before `dataloader2` has prepared torch for it.
_TORCHDATA = find_spec("torchdata")
HAS_DATALOADER2 = bool(
    _TORCHDATA and PathFinder.find_spec("dataloader2", _TORCHDATA.submodule_search_locations)
)

if HAS_DATALOADER2 and not TYPE_CHECKING:
    from cellpipes._torch.torchdata.dataloader2 import LoaderBase, ServiceBase, is_dispatcher
else:
    from cellpipes._torch.torchdata.plain import LoaderBase, ServiceBase, is_dispatcher

__all__ = ["HAS_DATALOADER2", "LoaderBase", "ServiceBase", "is_dispatcher"]
