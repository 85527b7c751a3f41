"""The public protocol of `cellpipes.formats`. A format that follows it imports from this module alone."""

from cellpipes._formats.hdf5_file import HDF5File, HDF5Matrix
from cellpipes._formats.protocol.contract import Matrix, Modality
from cellpipes._formats.tables import Table
from cellpipes._io.file import File
from cellpipes._io.location import Location

__all__ = ["File", "HDF5File", "HDF5Matrix", "Location", "Matrix", "Modality", "Table"]
