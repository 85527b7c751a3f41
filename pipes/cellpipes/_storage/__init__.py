"""Row numbers in, rows out: one reader per encoding."""

from cellpipes._storage.checks import FileChangedError
from cellpipes._storage.container import Container
from cellpipes._storage.convert import converting_on_disk
from cellpipes._storage.descriptors import release_files
from cellpipes._storage.elements import Description
from cellpipes._storage.location import Location
from cellpipes._storage.matrix import Layout, Matrix, RowSpans
from cellpipes._storage.mtx import describe_mtx, read_mtx
from cellpipes._storage.objects import as_matrix
from cellpipes._storage.recognise import open_container

__all__ = [
    "Container",
    "Description",
    "FileChangedError",
    "Layout",
    "Location",
    "Matrix",
    "RowSpans",
    "as_matrix",
    "converting_on_disk",
    "describe_mtx",
    "open_container",
    "read_mtx",
    "release_files",
]
