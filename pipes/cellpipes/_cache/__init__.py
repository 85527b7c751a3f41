"""`Cells.cache`: rows that are read once and kept packed, in memory, in a folder or on a device."""

from cellpipes._cache.matrices import DeviceCache, PackedMatrix
from cellpipes._cache.placing import cache_matrices

__all__ = ["DeviceCache", "PackedMatrix", "cache_matrices"]
