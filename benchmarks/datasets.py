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
        return Truth.load(self.folder / f"{name.partition('.')[0]}.truth.npz", self.plain_file(name))

    def plain_file(self, name: str) -> Path:
        """The uncompressed h5ad with the same cells, where there is one."""
        return self.folder / f"{name.partition('.')[0]}.h5ad"

    def cache_folder(self, work: Work) -> Path:
        return self.folder / f"{work.dataset}.cache"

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
        for path in self._files(work):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def evict(self, work: Work) -> None:
        for path in self._files(work):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # dirty pages are not dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _files(self, work: Work) -> list[Path]:
        path = self.folder / work.dataset
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        return [*files, *(self.cache_folder(work).glob("*.packed") if work.cache == "folder" else ())]
