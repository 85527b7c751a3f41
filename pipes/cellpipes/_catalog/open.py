"""From the arguments of `open` to a catalog."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.catalog import DIGEST_LENGTH, Catalog, ObsOptions
from cellpipes._catalog.features import Item, Measured, Peaks, asks_for_regions, stack_items
from cellpipes._catalog.fragments import recounted, require_one_genome
from cellpipes._catalog.inputs import read_datasets
from cellpipes._catalog.naming import Naming, Renaming
from cellpipes._catalog.pairing import Pairing, pair
from cellpipes._errors import check_choice, choices, listing
from cellpipes._formats.containers.streamed import stream_or_convert
from cellpipes._formats.contract import (
    NO_MODALITY,
    Dataset,
    Element,
    Modality,
    OpenOptions,
    check_is_matrix_path,
)
from cellpipes._formats.regions.inputs import as_regions
from cellpipes._formats.tables import read_names
from cellpipes._imports import pd
from cellpipes._io.many import for_each_file
from cellpipes._matrix.matrix import RowReader
from cellpipes._types import Array

Names = str | Iterable[str] | Mapping[str, str]
Join = str | Mapping[str, str | None] | None
Source = str | Mapping[str, Iterable[Hashable]]


class Address(NamedTuple):
    """Where a matrix is in each dataset. The modality is None for a MuData's global obsm."""

    modality: str | None
    path: str

    def __str__(self) -> str:
        return f"{self.modality}/{self.path}" if self.modality else self.path

    def holder(self, dataset: Dataset) -> Modality | None:
        return dataset.global_part if self.modality is None else dataset.modalities.get(self.modality)


def open_catalog(
    data: object,
    *,
    matrices: Names | None = None,
    obs: Names | None = (),
    join: Join = None,
    var_names: object = None,
    duplicates: str = "error",
    peaks: object = None,
    fragments: bool = False,
    source: Source | None = None,
    categories: Mapping[str, Iterable[Hashable]] | None = None,
    unknown: str = "error",
    missing_chunks: str = "error",
) -> Catalog:
    """Open `data`, with the options of `cellpipes.open`."""
    check_choice("duplicates=", duplicates, "error", "sum")
    check_join(join)
    options = obs_options(obs, source, categories, unknown)
    datasets, onto = read_samples(data, peaks, missing_chunks, fragments=fragments)
    namings = _naming_of_each(var_names, len(datasets))
    addresses = resolve_matrices(matrices, datasets)
    masks = not datasets[0].is_plain
    check_keys(options, addresses, masks=masks)
    known = [name for dataset in datasets for name in dataset.modalities if name]
    joins = join_of_each(join, {key: address.modality for key, address in addresses.items()}, known)

    visits = partial(_open_dataset, list(dict.fromkeys(addresses.values())))
    opened = list(for_each_file(visits, datasets, (each.name for each in datasets), "reading shapes"))
    pairings = [pairing for _, pairing in opened]
    found = {key: _settled([own.get(address) for own, _ in opened]) for key, address in addresses.items()}

    items = {
        key: [_item(addresses[key], *each) for each in zip(pairings, found[key], own, strict=True)]
        for key, own in _namings_by_matrix(found, namings).items()
    }
    stacks, measured = stack_matrices(items, joins, onto, sums=duplicates == "sum")
    present = {key: np.concatenate(list(map(_presence, own))) for key, own in items.items() if masks}
    elements = {key: f"{address}{_revisions(found[key])}" for key, address in addresses.items()}
    return Catalog(options, pairings, elements, stacks, measured, present, _modalities(addresses))


def read_samples(
    data: object, peaks: object, missing_chunks: str, *, fragments: bool
) -> tuple[list[Dataset], Peaks]:
    """Return the datasets, and what `peaks=` still asks of them once their fragments are counted."""
    if not isinstance(fragments, bool):
        raise TypeError("fragments= is True or False. To name a file, open cellpipes.formats.Fragments.")
    onto = as_peaks(peaks)
    check_choice("missing_chunks=", missing_chunks, "error", "fill")
    datasets = read_datasets(data, OpenOptions(fills_gaps=missing_chunks == "fill"))
    if fragments:
        datasets = recounted(datasets, onto)
        onto = None if onto is None else "exact"
    require_one_genome(datasets)
    return datasets, onto


def _open_dataset(addresses: Sequence[Address], dataset: Dataset) -> tuple[dict[Address, Element], Pairing]:
    with dataset.opened():
        # Shapes are checked first, so that a damaged length is refused before anything that long is read.
        return {at: own.open(at.path) for at in addresses if (own := at.holder(dataset))}, pair(dataset)


def _modalities(addresses: Mapping[str, Address]) -> dict[str, str]:
    """Return each key's modality. An AnnData's X and layers are one, under the key of the first."""
    plain = [key for key, at in addresses.items() if not at.modality and not at.path.startswith("obsm/")]
    return {key: at.modality or (plain[0] if key in plain else key) for key, at in addresses.items()}


def stack_matrices(
    items: Mapping[str, Sequence[Item]], joins: Mapping[str, str | None], peaks: Peaks, *, sums: bool = False
) -> tuple[dict[str, RowReader], dict[str, Measured]]:
    stacks, measured = {}, {}
    for key, own in items.items():
        stacks[key], measured[key] = stack_items(own, joins[key], peaks, sums=sums)
    require_peaks(peaks, measured)
    return stacks, measured


def require_peaks(peaks: Peaks, measured: Mapping[str, Measured]) -> None:
    """Refuse a `peaks=` that has mapped none of these matrices."""
    if (
        measured
        and asks_for_regions(peaks)
        and all(each.features.regions is None for each in measured.values())
    ):
        names = {key: each.features.var().index[:1] for key, each in measured.items()}
        examples = ", and ".join(f"{key!r} has {listing(own)}" for key, own in names.items())
        raise ValueError(
            f"peaks= is for features with names such as 'chr1:100-600', and no matrix has them: {examples}. "
            "Leave it out, or name the var column that holds such names with var_names=."
        )


def as_peaks(peaks: object) -> Peaks:
    if peaks is None or (isinstance(peaks, str) and peaks in ("merge", "exact")):
        return peaks
    try:
        return as_regions(peaks)
    except (FileNotFoundError, TypeError) as error:
        error.add_note('peaks= takes "merge", "exact", or regions, such as the path of a BED file.')
        raise


def check_join(join: Join) -> None:
    for each in join.values() if isinstance(join, Mapping) else [join]:
        if each is not None:
            check_choice("join=", each, "inner", "outer")


def join_of_each(
    join: Join, modalities: Mapping[str, str | None], others: Iterable[str] = ()
) -> dict[str, str | None]:
    """Return each batch key's join. A dict names batch keys or modalities, which may be unused `others`."""
    if not isinstance(join, Mapping):
        return dict.fromkeys(modalities, join)
    known = list(dict.fromkeys([*modalities, *filter(None, modalities.values()), *others]))
    for name in join:
        if name not in known:
            raise KeyError(f"join= names {name!r}, which is no modality or matrix. {choices(name, known)}")
    return {key: join.get(key, join.get(modality or key)) for key, modality in modalities.items()}


def _item(address: Address, pairing: Pairing, element: Element | None, column: Naming) -> Item:
    if element is None:
        return Item(None, pairing.n_cells)
    if address.modality is None:
        pairing.require_clear_barcodes(f"{pairing.name}: {address}")
    place = pairing.global_part if address.modality is None else pairing.modalities[address.modality]
    return Item(element, pairing.n_cells, place and place.rows, column)


def _presence(item: Item) -> Array:
    return np.full(item.n_cells, item.element is not None) if item.rows is None else item.rows >= 0


def _settled(elements: list[Element | None]) -> list[Element | None]:
    """Decide for the whole list whether its CSC matrices are streamed or converted."""
    matrices = stream_or_convert([element and element.matrix for element in elements])
    return [
        element._replace(matrix=matrix) if element and matrix else None
        for element, matrix in zip(elements, matrices, strict=True)
    ]


def _revisions(elements: Sequence[Element | None]) -> str:
    """Return what a checkpoint holds of the matrices' revisions. Most formats have none."""
    known = " ".join(element.revision for element in elements if element and element.revision)
    return known and f" at revision {hashlib.sha256(known.encode()).hexdigest()[:DIGEST_LENGTH]}"


def resolve_matrices(matrices: Names | None, datasets: Sequence[Dataset]) -> dict[str, Address]:
    """Return the modality and element of each batch key."""
    modalities = list(dict.fromkeys(key for dataset in datasets for key in dataset.modalities))
    if matrices is None:
        measured = [key for key in modalities if _has_features(key, datasets)]
        return {key or "X": Address(key, "X") for key in measured or modalities}
    addresses = {}
    for key, name in _by_key(matrices, "matrices").items():
        modality, path = _resolve(key, name, modalities, datasets)
        addresses[key] = Address(modality, re.sub("^X/", "layers/", path))  # SOMA spells a layer X/NAME.
    return addresses


def _has_features(key: str, datasets: Sequence[Dataset]) -> bool:
    """Return whether a modality has a matrix over features in any dataset. Some hold only labels."""
    return any(
        "X" in own.matrices or any(not path.startswith("obsm/") for path in own.matrices)
        for dataset in datasets
        if (own := dataset.modalities.get(key)) is not None
    )


def _resolve(key: str, path: str, modalities: list[str], datasets: Sequence[Dataset]) -> Address:
    path = path.strip("/")
    if modalities == [NO_MODALITY]:
        return Address(NO_MODALITY, path)
    head, _, rest = path.removeprefix("mod/").partition("/")
    if head in modalities:
        return Address(head, rest or "X")
    if head in ("X", "layers", "raw", "obsm"):
        if key in modalities:
            return Address(key, path)
        if head == "obsm" and any(
            dataset.global_part is not None and path in dataset.global_part.matrices for dataset in datasets
        ):
            return Address(None, path)
        if len(modalities) == 1:
            return Address(modalities[0], path)
        spelled = listing(f"{modality}/{path}" for modality in modalities)
        raise KeyError(f"{datasets[0].name} has modalities, so say whose {path} is meant: {spelled}.")
    check_is_matrix_path(path, datasets[0].name)
    raise KeyError(f"There is no modality {head!r} in {datasets[0].name}. {choices(head, modalities)}")


def _namings_by_matrix(
    found: dict[str, list[Element | None]], asked: list[Naming]
) -> dict[str, list[Naming]]:
    """Apply a column to each matrix that has it in any dataset: peaks have no gene ids."""
    for renaming in {each for each in asked if isinstance(each, Renaming)}:
        pairs = (pair for elements in found.values() for pair in zip(elements, asked, strict=True))
        tables = [each.var for each, own in pairs if own is renaming and each and each.var is not None]
        if tables and not any(len(renaming.pairs(read_names(table))[0]) for table in tables):
            raise renaming.unmatched(read_names(tables[0]), tables[0].name)
    wanted = {
        key: [
            (element.var, column)
            for element, column in zip(elements, asked, strict=True)
            if element is not None and element.var is not None and isinstance(column, str)
        ]
        for key, elements in found.items()
    }
    applies = [key for key in found if any(column in var.columns for var, column in wanted[key])]
    for key in applies or found:
        for var, column in wanted[key]:
            if column not in var.columns:
                raise KeyError(
                    f"{var.name} has no column {column!r} for var_names=. {choices(column, var.columns)} "
                    "A list gives a column for each file, with None for the index."
                )
    without_columns: list[Naming] = [None if isinstance(each, str) else each for each in asked]
    return {key: asked if key in applies else without_columns for key in found}


def obs_options(obs: Names | None, source: Source | None, categories: object, unknown: str) -> ObsOptions:
    check_choice("unknown=", unknown, "error", "missing")
    source_labels: list[Hashable] | None = None
    if isinstance(source, Mapping) and len(source) == 1:
        ((source, given),) = source.items()
        source_labels = [given] if isinstance(given, str) else list(given)
    if source is not None and not isinstance(source, str):
        raise TypeError(f'source= names the column to add, as in source="file", and cannot be {source!r}.')
    if categories is not None and not isinstance(categories, Mapping):
        raise TypeError('categories= maps columns to labels, as in categories={"cell_type": ["B", "T"]}.')
    labels = {name: _checked_labels(given, name) for name, given in (categories or {}).items()}
    columns = _by_key(() if obs is None else obs, "obs")
    return ObsOptions(columns, labels, unknown == "missing", source, source_labels)


def _checked_labels(categories: object, name: str) -> pd.Index:
    if isinstance(categories, pd.DataFrame):  # Iterating it would give its column names.
        raise TypeError(f"categories= takes a list of labels for {name!r}, not a DataFrame. Pass one column.")
    if isinstance(categories, str | set | frozenset | Mapping) or not isinstance(categories, Iterable):
        hint = " For a dict from label to code, that is sorted(codes, key=codes.get)."
        raise TypeError(
            f"The categories of {name!r} must be a list of labels, in the order of their codes."
            + (hint if isinstance(categories, Mapping) else "")
        )
    labels = pd.Index(list(categories), tupleize_cols=False)
    if labels.hasnans:
        raise ValueError(f"The categories of {name!r} include a missing value. Leave it out: its code is -1.")
    if not labels.is_unique:
        raise ValueError(f"The categories of {name!r} repeat {listing(labels[labels.duplicated()], 5)}.")
    return labels


def _by_key(names: Names, option: str) -> dict[str, str]:
    """Key a name, or each of a list, as it is spelled."""
    if isinstance(names, pd.DataFrame):  # Iterating it would give its column names.
        raise TypeError(f"{option}= takes names of what the data holds, not a DataFrame. {_remedy(option)}")
    if isinstance(names, Mapping):
        pairs = list(names.items())
    elif isinstance(names, str) or not isinstance(names, Iterable):
        pairs = [(names, names)]
    else:
        pairs = [(name, name) for name in (sorted(names) if isinstance(names, set | frozenset) else names)]
    if not all(isinstance(key, str) and isinstance(name, str) for key, name in pairs):
        raise TypeError(
            f"{option}= takes a name, a list of names or a dict from batch key to name: {names!r}. "
            + _remedy(option)
        )
    return {str(key): str(name) for key, name in pairs}


def _remedy(option: str) -> str:
    if option == "obs":
        return "To add columns of your own, write cells.join(table) or cells.assign(name=values)."
    return "To add a matrix of your own, put it in an AnnData, and open that."


def check_keys(options: ObsOptions, matrices: Iterable[str], *, masks: bool) -> None:
    """Refuse two things under one batch key."""
    claims = [("index", "the cells' row numbers")]
    for key in matrices:
        claims.append((key, "a matrix"))
        if masks:
            claims.append((f"{key}_present", f"the presence mask of {key!r}"))
    claims += [(key, "an obs column") for key in options.obs]
    if options.source is not None:
        claims.append((options.source, "source="))
    taken: dict[str, str] = {}
    for key, what in claims:
        if key in taken:
            raise ValueError(
                f"Batch keys collide: {key!r} would be both {taken[key]} and {what}. Rename one, as in "
                'obs={"new_key": "column"} or matrices={"new_key": "X"}.'
            )
        taken[key] = what


def _naming_of_each(var_names: object, n_datasets: int) -> list[Naming]:
    """Return for each dataset what names its features."""

    def is_one(given: object) -> bool:
        return given is None or callable(given) or isinstance(given, str | Mapping | pd.Series)

    def naming(given: object) -> Naming:
        return given if given is None or isinstance(given, str) else Renaming(given, "var_names=")

    if is_one(var_names):
        return [naming(var_names)] * n_datasets
    is_list = isinstance(var_names, Iterable) and not isinstance(var_names, pd.DataFrame)
    each = list(var_names) if is_list else []  # type: ignore[call-overload]
    if len(each) != n_datasets or not all(map(is_one, each)):
        raise ValueError(
            "var_names= takes the name of a var column, a function or a mapping; or a list with one for each "
            f"of the {n_datasets} items, and None for the index. To choose features, use .select."
        )
    return list(map(naming, each))
