"""Telling what the user gave: a file of some format, an object, a dict or a list."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from anndata import AnnData

from cellpipes._catalog.lone import take_modality
from cellpipes._errors import listing, reading
from cellpipes._formats import nodes
from cellpipes._formats.anndata.objects import from_anndata, from_mudata
from cellpipes._formats.anndata.stored import read_anndata, read_mudata
from cellpipes._formats.dataset import NO_MODALITY, Dataset, Modality
from cellpipes._formats.detect import open_container
from cellpipes._formats.mtx.folder import read_mtx_folder
from cellpipes._formats.roots import root_of
from cellpipes._formats.tenx import read_tenx
from cellpipes._io.location import Location

# Tried in order on the root of an HDF5 file or zarr store. Each gives None for a file that is not its own.
CONTAINER_READERS = (read_mudata, read_anndata, read_tenx)
FORMATS = "h5ad, h5mu, AnnData or MuData zarr, Cell Ranger h5, and 10x mtx folders"


def read_datasets(data: Any) -> list[Dataset]:
    """Read the structure of everything in `data`, and no matrix. Either all items are plain, or none is."""
    if not _is_list(data):
        return [read_dataset(data)]
    datasets = [read_dataset(each, f" {i}") for i, each in enumerate(data)]
    if not datasets:
        raise ValueError("The list to open is empty. If it comes from a glob, check the pattern.")
    names = list(
        dict.fromkeys(key for dataset in datasets for key in dataset.modalities if key != NO_MODALITY)
    )
    plain = [dataset for dataset in datasets if dataset.is_plain]
    if not plain or not names:
        return datasets
    if len(names) > 1:
        raise ValueError(
            f"{plain[0].name} has no modalities, but other items of the list have {listing(names)}. "
            f"Say which it is by giving it as a dict: {{{names[0]!r}: ...}}."
        )
    return [
        replace(dataset, modalities={names[0]: dataset.modalities[NO_MODALITY]})
        if dataset.is_plain
        else dataset
        for dataset in datasets
    ]


def read_dataset(data: Any, number: str = "") -> Dataset:
    """Read the structure of one path, URL, object or dict. `number` tells objects apart in messages."""
    if isinstance(data, str | os.PathLike):
        dataset = _read_location(Location(data))
    elif _is_mudata(data):
        dataset = from_mudata(data, f"MuData{number}")
    elif isinstance(data, AnnData):
        dataset = from_anndata(data, f"AnnData{number}")
    elif isinstance(data, Mapping) and not nodes.is_group(data):
        dataset = _read_dict(data, number)
    else:
        raise TypeError(
            f"Cannot open a {type(data).__name__}. Give a path or URL, an AnnData, a MuData, a dict of "
            "modalities, or one flat list of these. Wrap a bare matrix in anndata.AnnData(matrix)."
        )
    if not dataset.modalities:
        raise ValueError(f"{dataset.name} has no modality.")
    return dataset


def _is_mudata(data: Any) -> bool:
    # By its members, which spares everyone who opens files the import of mudata.
    return hasattr(type(data), "update_obs") and hasattr(data, "mod")


def _is_list(data: Any) -> bool:
    if isinstance(data, set | frozenset):
        raise TypeError("A set has no fixed order, so its cells would have none. Give sorted(...) instead.")
    if isinstance(data, str | bytes | os.PathLike | Mapping) or len(getattr(data, "shape", ())) > 1:
        return False
    return isinstance(data, Iterable) and not hasattr(data, "read")


def _read_location(location: Location) -> Dataset:
    container = open_container(location)
    if container is None:
        if dataset := read_mtx_folder(location):
            return dataset
        hint = _what_it_is(location)
        raise ValueError(f"{location.name} is not in a known format. {hint}These are read: {FORMATS}.")
    with reading(container.name), root_of(container) as root:
        for reader in CONTAINER_READERS:
            if dataset := reader(container, root):
                return dataset
        raise ValueError(
            f"{container.name} has no obs, mod or Cell Ranger matrix: it holds {listing(root, 10)}. "
            f"These are read: {FORMATS}."
        )


def _what_it_is(location: Location) -> str:
    """Say what to do about the things that downloads most often leave in place of the data."""
    if location.is_dir():
        return "To stack the files of a folder, give a list of them. "
    if not location.is_file():  # Opening a named pipe would wait for a writer.
        return ""
    with location.open() as file:
        start = file.read(512)
    if not start:
        return "It is empty. "
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04")) or start[257:262] == b"ustar":
        return "It is compressed as a whole, or an archive: unpack it first. "
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`. "
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "It is a web page: check the link that it came from. "
    return ""


def _read_dict(data: Mapping[Any, Any], number: str) -> Dataset:
    modalities: dict[str, Modality] = {}
    names = []
    for key, value in data.items():
        if not isinstance(key, str) or not key or "/" in key:
            raise ValueError(
                f"A dict's keys name modalities, in text without a slash, and cannot be {key!r}."
            )
        if isinstance(value, list | tuple):
            raise TypeError(
                f"The modality {key!r} is a list. To stack paired samples, give a list of dicts: "
                '[{"rna": rna1, "atac": atac1}, {"rna": rna2, "atac": atac2}].'
            )
        dataset = read_dataset(value, f"{number} {key!r}")
        if len(dataset.modalities) > 1 and key not in dataset.modalities:
            raise KeyError(
                f"{dataset.name} has no modality {key!r}. Use one of its own as the key: "
                f"{listing(dataset.modalities)}."
            )
        modalities[key] = take_modality(
            dataset, key if key in dataset.modalities else next(iter(dataset.modalities))
        )
        names.append(dataset.name)
    return Dataset(" + ".join(names) or "The dict", modalities)
