"""Fast, composable PyTorch datapipes for single-cell data, read in place."""

from importlib.metadata import version as _version

from cellpipes import formats, regions
from cellpipes._api.batches import Batches, Densify, PinMemory
from cellpipes._api.cells import Cells
from cellpipes._api.loader import Loader, ReadingService, parallel
from cellpipes._api.open import concat, indexed, itemwise, open
from cellpipes._statistics.components import Components
from cellpipes._values.batch import Batch
from cellpipes._values.csr import CSR

__version__ = _version("cellpipes")
__all__ = [
    "CSR",
    "Batch",
    "Batches",
    "Cells",
    "Components",
    "Densify",
    "Loader",
    "PinMemory",
    "ReadingService",
    "concat",
    "formats",
    "indexed",
    "itemwise",
    "open",
    "parallel",
    "regions",
]
