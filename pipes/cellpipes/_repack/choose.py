"""Which matrices a repacked file gets, and what of the sources it leaves out."""

from collections.abc import Mapping, Sequence

from cellpipes._catalog.inputs import read_dataset
from cellpipes._catalog.open import Address, resolve_matrices
from cellpipes._formats.contract import Dataset, Modality, open_element
from cellpipes._io import urls


def holder(dataset: Dataset, modality: str | None) -> Modality | None:
    """Return the dataset's modality of this name; None names a MuData's global tables."""
    return dataset.global_part if modality is None else dataset.modalities.get(modality)


def stored_matrices(datasets: Sequence[Dataset]) -> list[Address]:
    found: list[Address] = []
    for dataset in datasets:
        with dataset.opened():
            found += [
                Address(key, path) for key, own in dataset.modalities.items() for path in own.elements()
            ]
            found += [Address(None, path) for path in dataset.global_matrices()]
    return list(dict.fromkeys(found))


def in_every_source(address: Address, datasets: Sequence[Dataset]) -> bool:
    """Return whether every source with the modality has the matrix, so that no zeros are made up."""
    holders = [holder(dataset, address.modality) for dataset in datasets]
    if address.modality is None and None in holders:
        return False
    return all(own.has(address.path) for own in holders if own is not None)


def named_matrices(names: Sequence[str], datasets: Sequence[Dataset]) -> dict[Address, Address]:
    """Return the origin of each matrix to write, from names such as `layers/counts` and `X=layers/counts`."""
    chosen: dict[Address, Address] = {}
    for name in names:
        left, moves, right = name.partition("=")
        origin = resolve_matrices({left: right if moves else left}, datasets)[left]
        if origin.modality is None and not in_every_source(origin, datasets):
            raise KeyError(f"Not every source has {origin}.")
        for dataset in datasets:
            own = holder(dataset, origin.modality)
            if own is not None and not own.has(origin.path):
                open_element(own, origin.path)  # It raises, with the choices.
        target = _target(left, origin, datasets) if moves else origin
        if chosen.setdefault(target, origin) != origin:
            raise ValueError(f"Both {chosen[target]} and {origin} would be written as {target}.")
    return chosen


def _target(name: str, origin: Address, datasets: Sequence[Dataset]) -> Address:
    kind = name.partition("/")[0]
    bare = kind in ("X", "layers", "raw", "obsm")
    target = Address(origin.modality, name) if bare else resolve_matrices(name, datasets)[name]
    kind, _, key = target.path.partition("/")
    is_place = target.path in ("X", "raw/X") or (kind in ("layers", "obsm") and key and "/" not in key)
    if not is_place or (target.modality is None and kind != "obsm"):
        raise ValueError(
            f"{origin} cannot be written as {name!r}. Choose X, layers/NAME, raw/X or obsm/NAME."
        )
    if target.modality != origin.modality:
        raise ValueError(f"{origin} cannot move to another modality, as {name!r} would have it.")
    return target


def unnamed_parts(sources: Sequence[str | Mapping[str, str]]) -> list[str]:
    """Return what a file with modalities loses when `NAME=PATH` takes just one of them."""
    found = []
    for named in (source for source in sources if not isinstance(source, str)):
        for path in dict.fromkeys(named.values()):
            dataset, name = read_dataset(path), urls.shown(path)
            if len(dataset.modalities) > 1:
                found += [f"{key} of {name}" for key in dataset.modalities if named.get(key) != path]
            if dataset.global_part is not None:
                found.append(f"the global var and obsm of {name} (give it without NAME= to keep them)")
    return found


def other_parts(dataset: Dataset) -> list[str]:
    """Return what is neither a matrix of cells nor obs or var: uns, obsp, varm and so on."""
    return [
        f"{key}/{name}" if key else name
        for key, own in {"": dataset.global_part, **dataset.modalities}.items()
        if own is not None
        for name in own.other_parts()
    ]
