"""Formats that need arguments, and the protocol by which a third party adds one."""

from cellpipes._formats.detect import register
from cellpipes._formats.mtx.arguments import MatrixMarket
from cellpipes._formats.protocol import HDF5File, HDF5Matrix, Location, Matrix, Modality, Table

__all__ = ["HDF5File", "HDF5Matrix", "Location", "Matrix", "MatrixMarket", "Modality", "Table", "register"]
