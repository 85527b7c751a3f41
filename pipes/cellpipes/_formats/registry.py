"""The list of formats, finding by its content which one a source is in, and advice where it is in none."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from cellpipes._errors import listing
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.file import HDF5Container, snapshot_local_file
from cellpipes._formats.containers.nodes import Group
from cellpipes._formats.containers.zarr.backends import (
    FolderBackend,
    RemoteBackend,
    ZipBackend,
    find_metadata,
)
from cellpipes._formats.contract import DEFAULT_OPTIONS, NO_MODALITY, Dataset, Modality, OpenOptions
from cellpipes._imports import LazyModule, is_instance
from cellpipes._io.location import Location

Reader: TypeAlias = Callable[[Any], Modality | Mapping[str, Modality] | None]

_ENTRY_POINTS = "cellpipes.formats"
# A path or URL comes first as a container, if it is an HDF5 file or a zarr store, and then as a location.
_LOCATION = "cellpipes._io.location.Location"
_CONTAINER = "cellpipes._formats.containers.container.Container"
# R compresses with gzip, bzip2 or xz, so the name counts as well as the content.
_R_NAME = re.compile(r".*\.(rds|rdata|rda|robj|qs2?)(\.gz)?", re.IGNORECASE)
_R_STARTS = (b"X\n\0\0\0", b"RDX2\n", b"RDX3\n")

_zarr = LazyModule("cellpipes._formats.containers.zarr.store")


class _Format(NamedTuple):
    # For messages and `cellpipes inspect`.
    name: str
    # The reader, or the module of this package that has it as `read`, which is imported only when needed.
    read: Reader | str
    # The classes of the sources that it is asked about.
    takes: tuple[str, ...] = ("builtins.object",)
    # For the error that lists the file formats.
    title: str = ""
    # A container or a location knows its name and the options. An object's reader must be given them.
    takes_options: bool = False


# Tried in order, after those of third parties.
_BUILT_IN = (
    _Format("AnnData", "anndata.stored", (_CONTAINER,), "h5ad, h5mu, AnnData or MuData zarr"),
    _Format("SpatialData", "vendors", (_CONTAINER,), "SpatialData stores"),
    _Format("Cell Ranger h5", "tenx", (_CONTAINER,), "Cell Ranger h5"),
    _Format("loom", "loom", (_LOCATION,), "loom"),
    _Format("10x mtx", "mtx.folder", (_LOCATION, "cellpipes.formats.MatrixMarket"), "Matrix Market folders"),
    # Before parquet, since a Xenium folder has tables in that format.
    _Format("10x folder", "vendors", (_LOCATION,), "10x output folders"),
    _Format("parquet", "parquet", (_LOCATION, "cellpipes.formats.Parquet"), "Tahoe-100M and Orion parquet"),
    _Format(
        "soma",
        "soma",
        (_LOCATION, "tiledbsoma.ExperimentAxisQuery", "somacore.SOMAObject"),
        "TileDB-SOMA experiments",
    ),
    _Format("CSV", "count_tables.modality", (_LOCATION, "cellpipes.formats.CSV"), "CSV or TSV counts"),
    _Format("fragments", "fragments.modality", ("cellpipes.formats.Fragments",)),
    _Format("AnnData", "anndata.objects", ("mudata.MuData", "anndata.AnnData"), takes_options=True),
)
_registered: dict[str, _Format] = {}


def register(name: str, read: Reader) -> None:
    """Let `cellpipes.open` read another format. A name that is registered again is replaced.

    An installed package does the same with an entry point in the group `cellpipes.formats`, which the
    `cellpipes` command sees too.

    Parameters
    ----------
    name
        The format's name, for messages and `cellpipes inspect`.
    read
        Takes a `Location`, for a path or URL, or else the object that the user gave. It returns a `Modality`,
        a dict of them by name, or None for what is not in this format. It runs before the built-in formats,
        and on several threads at once for a list of URLs.

    Examples
    --------
    >>> import numpy as np, pandas as pd, cellpipes
    >>> class Plate:
    ...     counts = np.float32([[1], [2]])
    >>> def read_plate(source):
    ...     if not isinstance(source, Plate):
    ...         return None
    ...     obs, var = pd.DataFrame(index=["A1", "A2"]), pd.DataFrame(index=["CD3E"])
    ...     return cellpipes.formats.Modality(obs, var, {"X": source.counts})
    >>> cellpipes.formats.register("plate", read_plate)
    >>> cellpipes.open(Plate()).obs.index.tolist()
    ['A1', 'A2']
    """
    if not isinstance(name, str) or not callable(read):
        raise TypeError(f"register takes a name and a function, not {name!r} and {read!r}.")
    _registered[name] = _Format(name, read, title=name)


@cache
def _installed() -> dict[str, _Format]:
    found = {}
    for entry in sorted(entry_points(group=_ENTRY_POINTS), key=attrgetter("name", "value")):
        try:
            read = entry.load()
            if not callable(read):
                raise TypeError(f"It is a {type(read).__name__}, not a function.")
        except Exception as error:
            # To go on without it could leave one of its files to a format that reads it otherwise.
            raise ImportError(
                f"The package {entry.dist and entry.dist.name} adds the format {entry.name!r} to cellpipes, "
                f"but {entry.value} cannot be loaded. Update or uninstall that package. The cause: {error}"
            ) from error
        found[entry.name] = _Format(entry.name, read, title=entry.name)
    return found


def read_source(source: object, suffix: str = "", options: OpenOptions = DEFAULT_OPTIONS) -> Dataset | None:
    """Return the dataset at a path or URL, or in an object; None for an object that no format takes.

    An object is named after its class in messages, followed by `suffix`.
    """
    added = list({**_installed(), **_registered}.values())
    if not isinstance(source, str | os.PathLike | Location):
        return _read([*added, *_BUILT_IN], source, type(source).__name__ + suffix, options)
    location = Location(source, fills_gaps=options.fills_gaps)
    # A third party's location need not be a file, so none is looked for until they have declined.
    if dataset := _read(added, location, location.name, options):
        return dataset
    container = open_container(location, options)
    with container.root() if container else nullcontext() as root:
        for form in (container, location):
            if dataset := _read(_BUILT_IN, form, location.name, options):
                return replace(dataset, name=location.name, location=dataset.location or location)
        if root is None:
            problem = f"is not in a known format. {_advice_on_file(location)}"
        else:
            _refuse_h5seurat(root, location.name)
            problem = f"has no obs, mod or Cell Ranger matrix: it holds {listing(root, 10)}. "
    *titles, last = [each.title for each in (*_BUILT_IN, *added) if each.title]
    raise ValueError(f"{location.name} {problem}These are read: {', '.join(titles)}, and {last}.")


def _read(formats: Iterable[_Format], source: object, name: str, options: OpenOptions) -> Dataset | None:
    """Return what the first of `formats` that knows the source finds in it."""
    for each in formats:
        if not any(is_instance(source, kind) for kind in each.takes):
            continue
        read: Any = (
            import_module(f"{__package__}.{each.read}").read if isinstance(each.read, str) else each.read
        )
        found = read(source, name, options) if each.takes_options else read(source)
        if isinstance(found, Location) and isinstance(each.read, str):  # A folder stands for what is there.
            return read_source(found, options=options)
        if isinstance(found, Dataset):
            return found
        if isinstance(found, Modality):
            found = {NO_MODALITY: found}
        if isinstance(found, Mapping) and all(isinstance(own, Modality) for own in found.values()):
            modalities = {key: own.named(f"{name}:{key}" if key else name) for key, own in found.items()}
            return Dataset(name, modalities, format=each.name)
        if found is not None:
            raise TypeError(
                f"The reader of the format {each.name!r} returned a {type(found).__name__} for {name}. "
                "It must return a cellpipes.formats.Modality, a dict of them by name, or None."
            )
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
    if container := HDF5Container.of(file, options):
        return container
    # A web server may answer for a folder with a page that lists it.
    return _in_folder(location, options) if location.is_remote and start.startswith(b"<") else None


def _in_folder(location: Location, options: OpenOptions) -> Container | None:
    marker = find_metadata(location)
    if marker is None and not location.exists():
        raise location.not_found()
    backend = RemoteBackend(location, top=marker) if location.is_remote else FolderBackend(location.name)
    return _zarr.ZarrContainer(backend, marker, options) if marker else None


def _refuse_h5seurat(root: Group, name: str) -> None:
    if "assays" in root and ("meta.data" in root or "cell.names" in root):
        raise ValueError(
            f"{name} is a Seurat h5Seurat file, which cellpipes does not read. Convert it in R, with "
            'SeuratDisk::Convert("in.h5seurat", dest = "h5ad"), and open the h5ad. `cellpipes inspect` shows '
            "which of its matrices has the counts."
        )


def _advice_on_file(location: Location) -> str:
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
    if "fragments.tsv" in location.basename:
        return "To count fragments into regions, open cellpipes.formats.Fragments(path, regions). "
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
