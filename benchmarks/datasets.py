"""Find the generated datasets, hold some in memory, and control the page cache."""

import os
from pathlib import Path
from typing import Any

import anndata
import mudata

from benchmarks.specimens import specimens
from benchmarks.truth import Truth
from benchmarks.work import Work


class Datasets:
    """A folder of datasets. Names that agree up to the first dot hold the same cells."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: dict[str, Any] = {}

    def truth(self, name: str) -> Truth:
        return Truth.load(self.folder / f"{name.partition('.')[0]}.truth.npz")

    def paths(self, name: str) -> list[Path]:
        """The files or stores that a user would name: several for a collection, otherwise one."""
        path = self.folder / name
        return sorted(path.glob("*.h5ad")) or [path]

    def in_memory(self, name: str) -> Any:
        if name not in self._held:
            if name == "objects":
                self._held[name] = specimens(len(self.truth(name).labels))
            else:
                read = mudata.read_h5mu if name.endswith(".h5mu") else anndata.read_h5ad
                self._held[name] = read(self.folder / name)
        return self._held[name]

    def prepare(self, work: Work) -> None:
        """Load the data, or bring its files into the page cache. Processes forked later inherit both."""
        if work.in_memory:
            self.in_memory(work.dataset)
            return
        buffer = bytearray(1 << 22)
        for path in self._files(work.dataset):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def evict(self, name: str) -> None:
        for path in self._files(name):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # dirty pages are not dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _files(self, name: str) -> list[Path]:
        path = self.folder / name
        return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
