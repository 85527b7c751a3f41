"""A modality's graphs of cells by cells, which AnnData keeps in obsp."""

from abc import ABC, abstractmethod

from cellpipes._matrix.matrix import RowReader


class Graphs(ABC):
    """It is picklable, and reads nothing until it is asked. Rows and columns follow the modality's obs."""

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def open(self, name: str) -> RowReader | None:
        """Return a graph, or None if there is none of this name."""
