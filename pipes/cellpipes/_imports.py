"""Libraries that are imported on first use, so that `import cellpipes` and spawned workers start sooner."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["LazyModule", "h5py", "is_instance", "load_hdf5_filters", "pd", "require", "scipy"]


class LazyModule(ModuleType):
    """Stands for the module of this name, and imports it when one of its attributes is used."""

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # doctest and inspect probe for it, also where the library is missing.
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


def is_instance(value: object, class_path: str) -> bool:
    """Return whether `value` is of a class such as "anndata.AnnData", without importing its module.

    No instance can exist before that import.
    """
    module, _, name = class_path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def require(module: str, extra: str, purpose: str) -> None:
    """Import a library that comes with one of our extras, or say how to install it."""
    try:
        import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {library}: run `pip install '.[{extra}]'` in the cellpipes folder."
        ) from error


def load_hdf5_filters() -> None:
    """Register Blosc, zstd and the other third-party compression filters with h5py."""
    import_module("hdf5plugin")


if TYPE_CHECKING:
    import h5py
    import pandas as pd
    import scipy
else:
    h5py, pd, scipy = LazyModule("h5py"), LazyModule("pandas"), LazyModule("scipy")
