"""From the arguments of `open` to a catalog."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.catalog import DIGEST_LENGTH, Catalog
from cellpipes._catalog.features import Item, Measured, join_features
from cellpipes._catalog.inputs import read_datasets
from cellpipes._catalog.options import (
    Names,
    Source,
    by_key,
    check_keys,
    obs_options,
    open_options,
    var_column_of_each,
)
from cellpipes._catalog.pairing import AlignedTable, DatasetGraphs, Pairing, pair
from cellpipes._errors import choices, listing
from cellpipes._formats.containers.streamed import stream_or_convert
from cellpipes._formats.contract import NO_MODALITY, Dataset, Element, check_is_matrix_path
from cellpipes._matrix.views import stack, take_rows
from cellpipes._types import Array


class Address(NamedTuple):
    """Where a matrix is in each dataset. The modality is None for a MuData's global obsm."""

    modality: str | None
    path: str

    def __str__(self) -> str:
        return f"{self.modality}/{self.path}" if self.modality else self.path


def open_catalog(
    data: object,
    *,
    matrices: Names | None = None,
    obs: Names | None = (),
    join: str | None = None,
    var_names: str | Sequence[str | None] | None = None,
    source: Source | None = None,
    categories: Mapping[str, Iterable[Hashable]] | None = None,
    unknown: str = "error",
    missing_chunks: str = "error",
) -> Catalog:
    """Open `data`, with the options of `cellpipes.open`."""
    if join not in (None, "inner", "outer"):
        raise ValueError(f'join= must be "inner" or "outer", not {join!r}.')
    options = obs_options(obs, source, categories, unknown)
    datasets = read_datasets(data, open_options(missing_chunks))
    var_columns = var_column_of_each(var_names, len(datasets))
    addresses = resolve_matrices(matrices, datasets)
    masks = not datasets[0].is_plain
    check_keys(options, addresses, masks=masks)

    pairings: list[Pairing] = []
    found: dict[str, list[Element | None]] = {key: [] for key in addresses}
    for dataset in datasets:
        with dataset.opened():
            # Shapes are checked first, so that a damaged length is refused before anything that long is read.
            opened = {
                address: _open_element(dataset, address) for address in dict.fromkeys(addresses.values())
            }
            pairings.append(pair(dataset))
        for key, address in addresses.items():
            found[key].append(opened[address])
    found = {key: _settled(elements) for key, elements in found.items()}

    lengths = [pairing.n_cells for pairing in pairings]
    stacks, features, measured, present = {}, {}, {}, {}
    for key, columns in _naming_columns(found, var_columns).items():
        features[key], parts = join_features(found[key], columns, join)
        places = [
            None if part is None else _place(pairing, addresses[key])
            for part, pairing in zip(parts, pairings, strict=True)
        ]
        parts = [
            part and place and take_rows(part, place.rows) for part, place in zip(parts, places, strict=True)
        ]
        stacks[key] = stack(parts, lengths)
        items = [
            Item(length, element and element.measured, place and place.rows)
            for length, element, place in zip(lengths, found[key], places, strict=True)
        ]
        measured[key] = Measured(features[key], items)
        if masks:
            present[key] = np.concatenate([_mask(*each) for each in zip(places, lengths, strict=True)])
    elements = {key: f"{address}{_revisions(found[key])}" for key, address in addresses.items()}
    graphs = list(map(DatasetGraphs.of, datasets, pairings))
    return Catalog(options, pairings, elements, stacks, features, measured, present, graphs)


def _settled(elements: list[Element | None]) -> list[Element | None]:
    matrices = stream_or_convert([element and element.matrix for element in elements])
    return [
        element and matrix and element._replace(matrix=matrix)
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
    return {
        key: _with_usual_path(_resolve(key, path, modalities, datasets))
        for key, path in by_key(matrices, "matrices").items()
    }


def _with_usual_path(address: Address) -> Address:
    """Take X/NAME, as SOMA spells a layer, for layers/NAME."""
    is_layer = address.path.startswith("X/")
    return address._replace(path=f"layers/{address.path.removeprefix('X/')}") if is_layer else address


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


def _open_element(dataset: Dataset, address: Address) -> Element | None:
    modality = dataset.global_part if address.modality is None else dataset.modalities.get(address.modality)
    return None if modality is None else modality.open(address.path)


def _place(pairing: Pairing, address: Address) -> AlignedTable | None:
    if address.modality is not None:
        return pairing.modalities[address.modality]
    if pairing.unclear_barcode is not None:
        raise ValueError(
            f"{pairing.name}: {address} cannot be matched to the cells, since the barcode "
            f"{pairing.unclear_barcode!r} repeats. Make the barcodes unique."
        )
    return pairing.global_part


def _mask(place: AlignedTable | None, n_cells: int) -> Array:
    if place is None or place.rows is None:
        return np.full(n_cells, place is not None)
    return place.rows >= 0


def _naming_columns(
    found: dict[str, list[Element | None]], asked: list[str | None]
) -> dict[str, list[str | None]]:
    """Apply `var_names` to each matrix that has such a column in any dataset: peaks have no gene ids."""
    wanted = {
        key: [
            (element.var, column)
            for element, column in zip(elements, asked, strict=True)
            if element is not None and element.var is not None and column is not None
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
    return {key: asked if key in applies else [None] * len(asked) for key in found}
