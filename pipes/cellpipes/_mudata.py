"""The import of mudata, whose release 0.4.1 fails beside anndata 0.14."""

import sys

try:
    from mudata import MuData
except TypeError:
    # Only its accessors fail, and mudata does without them where they cannot be imported.
    for _name in [name for name in sys.modules if name.partition(".")[0] == "mudata"]:
        del sys.modules[_name]
    sys.modules["mudata.acc"] = None  # type: ignore[assignment]
    from mudata import MuData

__all__ = ["MuData"]
