"""Formats that need arguments, and the protocol by which a third party adds one."""

from cellpipes._formats.mtx.arguments import MatrixMarket
from cellpipes._formats.parquet.source import Parquet
from cellpipes._formats.protocol import File, HDF5File, HDF5Matrix, Location, Matrix, Modality, Table
from cellpipes._formats.registry import register

__all__ = [
    "File",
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
