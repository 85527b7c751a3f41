"""From what the user gave to datasets: one source, a dict of modalities, or a list of these."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TypeGuard

from cellpipes._catalog.obs_columns import ObsValues, read_column
from cellpipes._catalog.pairing import Pairing, pair_tables
from cellpipes._errors import listing
from cellpipes._formats.containers import streamed
from cellpipes._formats.contract import DEFAULT_OPTIONS, NO_MODALITY, Dataset, Modality, OpenOptions
from cellpipes._formats.fragments import Fragments
from cellpipes._formats.registry import read_source
from cellpipes._formats.tables import ALL_ROWS, Table, read_names
from cellpipes._imports import pd
from cellpipes._io.location import Location, is_location
from cellpipes._io.many import for_each_file
from cellpipes._io.remote.client import asking_once
from cellpipes._types import Array


@asking_once()
def read_datasets(data: object, options: OpenOptions = DEFAULT_OPTIONS) -> list[Dataset]:
    """Read the structure of everything in `data`. Either all of the datasets have modalities, or none has."""
    if not _is_list(data) and not is_location(data):
        return [read_dataset(data, "", options)]
    items = [found for each in (data if _is_list(data) else [data]) for found in _expand(each)]
    options = options._replace(is_in_long_list=len(items) > streamed.MOST_IN_SHORT_LIST)
    if not items:
        raise ValueError("The list to open is empty. If it comes from a glob, check the pattern.")

    def read(number: int) -> Dataset:
        return _read_item(items[number], f" {number}", options)

    # The first goes alone, to find what the others share, such as an atlas's table of genes.
    datasets = [read(0), *for_each_file(read, range(1, len(items)), _addresses(items), "opening")]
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


@asking_once()
def read_dataset(data: object, number: str = "", options: OpenOptions = DEFAULT_OPTIONS) -> Dataset:
    """Read the structure of one path, URL, object or dict. `number` tells objects apart in messages."""
    first, *others = _expand(data)
    if others:
        raise ValueError(
            f"A pattern matches {len(others) + 1:,} files, where one is needed: {first}, {others[0]}... "
            "Name one. To stack paired samples, give a list with a dict for each."
        )
    return _read_item(first, number, options)


def _expand(data: object) -> Sequence[object]:
    """Return the locations that a path, a URL or a pattern stands for, and anything else as it is."""
    return Location(data).expand() if is_location(data) else [data]


def _addresses(items: Iterable[object]) -> Iterator[str]:
    for item in items:
        yield from map(str, filter(is_location, item.values() if isinstance(item, dict) else [item]))


def _read_item(data: object, number: str, options: OpenOptions) -> Dataset:
    dataset = read_source(data, number, options)
    # An h5py.File is a mapping too, but not one of modalities.
    if dataset is None and isinstance(data, Mapping) and not hasattr(data, "attrs"):
        dataset = _read_dict(data, number, options)
    if dataset is None:
        raise TypeError(
            f"Cannot open a {type(data).__name__}. Give a path or URL, an AnnData, a MuData, a dict of "
            "modalities, or one flat list of these. Wrap a bare matrix in anndata.AnnData(matrix)."
        )
    if not dataset.modalities:
        raise ValueError(f"{dataset.name} has no modality.")
    return replace(dataset, paths=(str(dataset.location),)) if is_location(data) else dataset


def _is_list(data: object) -> TypeGuard[Iterable[object]]:
    if isinstance(data, set | frozenset):
        raise TypeError("A set has no fixed order, so its cells would have none. Give sorted(...) instead.")
    if is_location(data) or isinstance(data, bytes | Mapping) or len(getattr(data, "shape", ())) > 1:
        return False
    return isinstance(data, Iterable) and not hasattr(data, "read")


def _read_dict(data: Mapping[object, object], number: str, options: OpenOptions) -> Dataset:
    modalities: dict[str, Modality] = {}
    datasets: dict[object, Dataset] = {}
    # Fragments come last if they take their cells from the other modalities.
    for key, value in sorted(data.items(), key=lambda item: _lacks_barcodes(item[1])):
        if not isinstance(key, str) or not key or "/" in key:
            raise ValueError(
                f"A dict's keys name modalities, in text without a slash, and cannot be {key!r}."
            )
        if isinstance(value, list | tuple):
            raise TypeError(
                f"The modality {key!r} is a list. To stack paired samples, give a list of dicts: "
                '[{"rna": rna1, "atac": atac1}, {"rna": rna2, "atac": atac2}].'
            )
        if modalities and _lacks_barcodes(value):
            others = pair_tables(
                f"The dict{number}", {name: own.obs for name, own in modalities.items()}, None
            )
            value = replace(value, barcodes=[name for some in others.barcode_slices() for name in some])
        dataset = datasets[key] = read_dataset(value, f"{number} {key!r}", options)
        if len(dataset.modalities) > 1 and key not in dataset.modalities:
            raise KeyError(
                f"{dataset.name} has no modality {key!r}. Use one of its own as the key: "
                f"{listing(dataset.modalities)}."
            )
        modalities[key] = take_modality(
            dataset, key if key in dataset.modalities else next(iter(dataset.modalities))
        )
    name = " + ".join(datasets[key].name for key in data) or "The dict"
    location = datasets["atac"].location if "atac" in datasets else None
    paths = tuple(path for each in datasets.values() for path in each.paths)
    return Dataset(name, {str(key): modalities[str(key)] for key in data}, location=location, paths=paths)


def _lacks_barcodes(value: object) -> TypeGuard[Fragments]:
    return isinstance(value, Fragments) and value.barcodes is None


def take_modality(dataset: Dataset, key: str) -> Modality:
    """Return one modality of a dataset, with the global columns that it lacks."""
    modality = dataset.modalities[key]
    if dataset.global_part is not None:
        copies = {
            f"{name}:{column}" for name, own in dataset.modalities.items() for column in own.obs.columns
        }
        known = copies.union(modality.obs.columns)
        if extra := [column for column in dataset.global_part.obs.columns if column not in known]:
            return replace(modality, obs=_WithGlobalColumns(modality.obs, dataset.global_part.obs, extra))
    return modality


class _WithGlobalColumns(Table):
    """A modality's obs, then `extra` columns of the global obs, matched by barcode when first read."""

    def __init__(self, own: Table, global_part: Table, extra: list[str]) -> None:
        self._own, self._global = own, global_part
        self.name, self.n_rows, self.index_name = own.name, own.n_rows, own.index_name
        self.columns = [*own.columns, *extra]
        # A column is read in many slices, and each would otherwise search the whole global table.
        self._last_read: tuple[str, ObsValues] | None = None

    def names(self, rows: slice = ALL_ROWS) -> Array:
        return read_names(self._own, rows)

    def column(self, name: str, rows: slice = ALL_ROWS) -> pd.Series:
        if name in self._own.columns:
            return self._own.column(name, rows)
        last = self._last_read
        if last is None or last[0] != name:
            values = read_column(self._pairing, name, code_text=True)
            assert values is not None
            last = self._last_read = name, values
        return last[1]._replace(series=last[1].series.iloc[rows].reset_index(drop=True)).as_stored()

    def chunk_rows(self) -> int:
        return self._own.chunk_rows()

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._own.opened():
            try:
                yield
            finally:
                self._last_read = None

    @cached_property
    def _pairing(self) -> Pairing:
        """Pair the two tables, with the cells in the modality's order."""
        return pair_tables(self.name, {NO_MODALITY: self._own}, self._global).cells_of(NO_MODALITY)
