"""Reference libraries that would be slow to import in the usual way."""

import sys
from unittest.mock import Mock

import pytest

__all__ = ["muon"]

# No test needs muon's neighbour graphs, whose libraries compile for a minute when first imported.
_METRICS = ("euclidean", "sparse_euclidean", "sparse_jaccard")  # muon wraps these on import.
_STAND_IN = Mock(**{f"{metric}.py_func": lambda: None for metric in _METRICS})
with pytest.MonkeyPatch.context() as patch:
    for name in ("pynndescent.distances", "pynndescent.sparse", "umap.umap_"):
        patch.setitem(sys.modules, name, _STAND_IN)
    import muon
