"""Formats that need arguments, and the protocol by which a third party adds one."""

from cellpipes._formats.contract import Matrix, Modality
from cellpipes._formats.count_tables import CSV
from cellpipes._formats.fragments import Fragments
from cellpipes._formats.hdf5_file import HDF5File, HDF5Matrix
from cellpipes._formats.mtx import MatrixMarket
from cellpipes._formats.parquet import Parquet
from cellpipes._formats.registry import register
from cellpipes._formats.tables import Table
from cellpipes._io.file import File
from cellpipes._io.location import Location

__all__ = [
    "CSV",
    "File",
    "Fragments",
    "HDF5File",
    "HDF5Matrix",
    "Location",
    "Matrix",
    "MatrixMarket",
    "Modality",
    "Parquet",
    "Table",
    "register",
]
