"""The list of formats, and finding by its content which one a source is in.

What to tell people about files that no format reads.
"""

import os
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from cellpipes._errors import listing
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.local import is_hdf5, snapshot_local_file
from cellpipes._formats.containers.nodes import Group
from cellpipes._formats.containers.zarr.backends import (
    FolderBackend,
    RemoteBackend,
    ZipBackend,
    find_metadata,
)
from cellpipes._formats.contract import DEFAULT_OPTIONS, NO_MODALITY, Dataset, Modality, OpenOptions
from cellpipes._formats.hdf5_file import FillingLocation
from cellpipes._imports import LazyModule, is_instance
from cellpipes._io.local import LocalFile
from cellpipes._io.location import Location

Reader: TypeAlias = Callable[[Any], Modality | Mapping[str, Modality] | None]


class Format(NamedTuple):
    # Takes a source, its name and the options, and returns None for what is not in this format.
    read: Callable[[Any, str, OpenOptions], Dataset | None]
    # The class of the source: `CONTAINER`, `LOCATION`, or that of a user's object.
    takes: str
    # For the error that lists the file formats.
    title: str = ""


def _read_of(module: str) -> Callable[..., Any]:
    """Return the `read` of a module in this package, which is imported only once a source gets that far."""
    return lambda *arguments: import_module(f"{__package__}.{module}").read(*arguments)


def _module(module: str) -> Callable[[Any, str, OpenOptions], Dataset | None]:
    """A container or a location knows the options itself."""
    return lambda source, name, _: _read_of(module)(source, name)


def _by_protocol(module: str, format_name: str) -> Callable[[Any, str, OpenOptions], Dataset | None]:
    return lambda source, name, _: read_with(_read_of(module), format_name, source, name)


# A path or URL comes first as a container, if it is an HDF5 file or a zarr store, and then as a location.
CONTAINER = "cellpipes._formats.containers.container.Container"
LOCATION = "cellpipes._io.location.Location"

# Tried in order.
FORMATS = [
    Format(_module("anndata.stored"), CONTAINER, "h5ad, h5mu, AnnData or MuData zarr"),
    Format(_module("tenx"), CONTAINER, "Cell Ranger h5"),
    Format(_by_protocol("loom.file", "loom"), LOCATION, "loom"),
    Format(_module("mtx.folder"), LOCATION, "Matrix Market folders"),
    Format(_module("mtx.folder"), "cellpipes._formats.mtx.arguments.MatrixMarket"),
    Format(_by_protocol("parquet.source", "parquet"), LOCATION, "Tahoe-100M and Orion parquet"),
    Format(_by_protocol("parquet.source", "parquet"), "cellpipes._formats.parquet.source.Parquet"),
    Format(_by_protocol("soma.experiment", "soma"), LOCATION, "TileDB-SOMA experiments"),
    Format(_by_protocol("soma.experiment", "soma"), "tiledbsoma.ExperimentAxisQuery"),
    Format(_by_protocol("soma.experiment", "soma"), "somacore.SOMAObject"),
    Format(_read_of("anndata.objects"), "mudata.MuData"),
    Format(_read_of("anndata.objects"), "anndata.AnnData"),
]
# Third parties' readers by name, tried before ours.
_registered: dict[str, Reader] = {}

_classic = LazyModule("cellpipes._formats.containers.hdf5.classic_container")
_hdf5 = LazyModule("cellpipes._formats.containers.hdf5.file")
_zarr = LazyModule("cellpipes._formats.containers.zarr.store")


def register(name: str, read: Reader) -> None:
    """Let `cellpipes.open` read another format. A name that is registered again is replaced.

    Parameters
    ----------
    name
        The format's name, for messages and `cellpipes inspect`.
    read
        Takes a `Location`, for a path or URL, or else the object that the user gave. It returns a `Modality`,
        a dict of them by name, or None for what is not in this format. It runs before the built-in formats.
    """
    if not isinstance(name, str) or not callable(read):
        raise TypeError(f"register takes a name and a function, not {name!r} and {read!r}.")
    _registered[name] = read


def read_source(source: object, suffix: str = "", options: OpenOptions = DEFAULT_OPTIONS) -> Dataset | None:
    """Return the dataset at a path or URL, or in an object; None for an object that no format takes.

    An object is named after its class in messages, followed by `suffix`.
    """
    if not isinstance(source, str | os.PathLike | Location):
        registered = _try_registered(source, type(source).__name__ + suffix)
        return registered or _try_formats(source, None, suffix, options)
    location = (FillingLocation if options.fills_gaps else Location)(source)
    if dataset := _try_registered(location, location.name):
        return dataset
    container = open_container(location, options)
    with container.root() if container else nullcontext() as root:
        if dataset := _try_formats(container, location.name) or _try_formats(location, location.name):
            return dataset
        if root is None:
            problem = f"is not in a known format. {advice_on_file(location)}"
        else:
            refuse_h5seurat(root, location.name)
            problem = f"has no obs, mod or Cell Ranger matrix: it holds {listing(root, 10)}. "
    *titles, last = [*(each.title for each in FORMATS if each.title), *_registered]
    raise ValueError(f"{location.name} {problem}These are read: {', '.join(titles)}, and {last}.")


def read_with(read: Reader, format_name: str, source: object, name: str) -> Dataset | None:
    """Return the dataset that `read` finds in `source`, or None if it is in another format."""
    found = read(source)
    if found is None:
        return None
    found = {NO_MODALITY: found} if isinstance(found, Modality) else found
    if not isinstance(found, Mapping) or not all(isinstance(each, Modality) for each in found.values()):
        raise TypeError(
            f"The reader of the format {format_name!r} returned a {type(found).__name__} for {name}. "
            "It must return a cellpipes.formats.Modality, a dict of them by name, or None."
        )
    modalities = {key: each.named(f"{name}:{key}" if key else name) for key, each in found.items()}
    return Dataset(name, modalities, format=format_name)


def _try_registered(source: object, name: str) -> Dataset | None:
    found = (read_with(read, format_name, source, name) for format_name, read in _registered.items())
    return next(filter(None, found), None)


def _try_formats(
    source: object, name: str | None, suffix: str = "", options: OpenOptions = DEFAULT_OPTIONS
) -> Dataset | None:
    for read, takes, _ in FORMATS:
        if is_instance(source, takes) and (
            dataset := read(source, name or takes.split(".")[-1] + suffix, options)
        ):
            return dataset
    return None


def open_container(location: Location, options: OpenOptions = DEFAULT_OPTIONS) -> Container | None:
    """Return the HDF5 file, or the zarr store in a folder or a zip file; None for anything else."""
    return _in_file(location, options) if _is_file(location) else _in_folder(location, options)


def _is_file(location: Location) -> bool:
    try:
        return location.is_file()
    except PermissionError:  # A server may forbid a folder and still serve what is in it.
        if find_metadata(location) is None:
            raise
        return False


def _in_file(location: Location, options: OpenOptions) -> Container | None:
    file = location.file() if location.is_remote else snapshot_local_file(location.name)
    with file.open() as stream:
        start = stream.read(4)
        if start == b"PK\x03\x04":
            backend = ZipBackend.open(file)
            return _zarr.ZarrContainer(backend, file, options) if backend else None
        if is_hdf5(stream, file.size):
            # A file that this process is writing is of a subclass, and is left to h5py.
            is_quick = options.is_in_long_list and type(file) is LocalFile
            kind = _classic.ClassicContainer if is_quick else _hdf5.HDF5Container
            container: Container = kind(file, options)
            return container
    # A web server may answer for a folder with a page that lists it.
    return _in_folder(location, options) if location.is_remote and start.startswith(b"<") else None


def _in_folder(location: Location, options: OpenOptions) -> Container | None:
    marker = find_metadata(location)
    if marker is None and not location.exists():
        raise location.not_found()
    backend = RemoteBackend(location) if location.is_remote else FolderBackend(location.name)
    return _zarr.ZarrContainer(backend, marker, options) if marker else None


# R compresses with gzip, bzip2 or xz, so the name counts as well as the content.
_R_NAME = re.compile(r".*\.(rds|rdata|rda|robj|qs2?)(\.gz)?", re.IGNORECASE)
_R_STARTS = (b"X\n\0\0\0", b"RDX2\n", b"RDX3\n")


def refuse_h5seurat(root: Group, name: str) -> None:
    if "assays" in root and ("meta.data" in root or "cell.names" in root):
        raise ValueError(
            f"{name} is a Seurat h5Seurat file, which cellpipes does not read. Convert it in R, with "
            'SeuratDisk::Convert("in.h5seurat", dest = "h5ad"), and open the h5ad. `cellpipes inspect` shows '
            "which of its matrices has the counts."
        )


def advice_on_file(location: Location) -> str:
    """Return what to do about the things that downloads most often leave in place of the data."""
    if location.is_dir():
        return "To stack the files of a folder, give a list of them. "
    if not location.is_file():  # Opening a named pipe would wait for a writer.
        return ""
    with location.open() as file:
        start = file.read(512)
    if not start:
        return "It is empty. "
    if _R_NAME.fullmatch(location.basename) or _unzipped(start).startswith(_R_STARTS):
        return (
            "It is an R object (.rds or .RData), such as Seurat saves, which only R reads. Convert it there, "
            'with anndataR::write_h5ad(readRDS("in.rds"), "out.h5ad"), and open the h5ad. '
        )
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04")) or start[257:262] == b"ustar":
        return "It is compressed as a whole, or an archive: unpack it first. "
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`. "
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "It is a web page: check the link that it came from. "
    return ""


def _unzipped(start: bytes) -> bytes:
    with suppress(zlib.error):
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, 16)
    return start
