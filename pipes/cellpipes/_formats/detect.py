"""Telling from its content what kind of container is at a location."""

from cellpipes._formats.container import Container
from cellpipes._formats.hdf5.file import HDF5Container, is_hdf5
from cellpipes._formats.hdf5.open_for_writing import snapshot_local_file
from cellpipes._formats.zarr.backends import FolderBackend, RemoteBackend, ZipBackend, find_metadata
from cellpipes._formats.zarr.store import ZarrContainer
from cellpipes._io.location import Location


def open_container(location: Location) -> Container | None:
    """Open an HDF5 file, or a zarr store in a folder or a zip file. Gives None for anything else."""
    location = Location(location)
    container = _in_file(location) if _is_file(location) else _in_folder(location)
    if container is not None:
        with container.root():  # So that a truncated file fails now.
            pass
    return container


def _is_file(location: Location) -> bool:
    try:
        return location.is_file()
    except PermissionError:  # A server may forbid a folder and still serve what is in it.
        if find_metadata(location) is None:
            raise
        return False


def _in_file(location: Location) -> Container | None:
    file = location.file() if location.is_remote else snapshot_local_file(location.name)
    with file.open() as stream:
        start = stream.read(4)
        if start == b"PK\x03\x04":
            backend = ZipBackend.open(file)
            return ZarrContainer(backend, file) if backend else None
        if is_hdf5(stream, file.size):
            return HDF5Container(file)
    # A web server may answer for a folder with a page that lists it.
    return _in_folder(location) if location.is_remote and start.startswith(b"<") else None


def _in_folder(location: Location) -> Container | None:
    if marker := find_metadata(location):
        return ZarrContainer(
            RemoteBackend(location) if location.is_remote else FolderBackend(location.name), marker
        )
    if not location.exists():
        raise location.not_found()
    return None
