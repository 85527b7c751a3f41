"""Write any sources as one uncompressed CSR h5ad or h5mu: which matrices it gets, and what is left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cellpipes._catalog.inputs import read_dataset
from cellpipes._catalog.open import Address, read_samples, require_peaks, resolve_matrices
from cellpipes._catalog.pairing import Pairing, pair
from cellpipes._errors import choices, listing
from cellpipes._formats.contract import NO_MODALITY, Dataset
from cellpipes._io import urls
from cellpipes._matrix.convert import converting_on_disk
from cellpipes._repack.layouts import Writer
from cellpipes._write.destination import check_destination, require_free, staged
from cellpipes._write.elements import new_store

# The most bytes of converted CSC or mtx data to hold in memory, over all sources.
_CONVERTED_BYTES = 512 << 20


@dataclass(frozen=True)
class Summary:
    cells: int
    size: int
    written: list[str]
    left_out: list[str]
    notes: list[str]


def repack(
    sources: Sequence[str | Mapping[str, str]],
    destination: str,
    bar: tqdm,
    *,
    matrices: Sequence[str] = (),
    join: str | None = None,
    var_names: str | None = None,
    duplicates: str = "error",
    peaks: str | None = None,
    fragments: bool = False,
    missing_chunks: str = "error",
    overwrite: bool = False,
) -> Summary:
    """Stack `sources`, each a path or a dict of modalities, into a new file."""
    paths = [path for each in sources for path in ([each] if isinstance(each, str) else each.values())]
    path = check_destination(destination, paths, (".h5ad", ".h5mu", ""))
    require_free(path, overwrite=overwrite)
    datasets, onto = read_samples(list(sources), peaks, missing_chunks, fragments=fragments)
    chosen, left_out = _choose(datasets, matrices)
    left_out += _unnamed_parts(sources)
    keys = list(dict.fromkeys(target.modality for target in chosen if target.modality is not None))
    is_mudata = _is_mudata(path, keys)
    kept = [
        replace(dataset, modalities={k: dataset.modalities[k] for k in keys if k in dataset.modalities})
        for dataset in datasets
    ]
    left_out += [f"{dataset.name} (it lacks {listing(keys)})" for dataset in kept if not dataset.modalities]
    datasets = [dataset for dataset in kept if dataset.modalities]

    writer = Writer(chosen, join, var_names, onto, duplicates == "sum", bool(matrices), bar, left_out)
    with (
        staged(path, overwrite=overwrite) as draft,
        converting_on_disk(draft.parent, _CONVERTED_BYTES // len(datasets)),
    ):
        with new_store(draft, is_mudata=is_mudata) as file:
            pairings = [pair(dataset) for dataset in datasets]
            bar.reset(sum(_n_rows(origin.modality, pairings) for origin in chosen.values()))
            if is_mudata:
                writer.h5mu(file, datasets, pairings, keys)
            else:
                writer.h5ad(file, datasets, keys[0])
        if var_names is not None and var_names not in writer.var_columns:
            raise KeyError(f"There is no var column {var_names!r}. {choices(var_names, writer.var_columns)}")
        require_peaks(onto, writer.measured)
    for pairing in pairings:
        table, rows = pairing.global_part or (None, None)
        if table is not None and rows is not None and (lost := table.n_rows - np.count_nonzero(rows >= 0)):
            writer.left_out.append(f"{lost:,} cells of {pairing.name} that have no matrix here")
    cells = sum(pairing.n_cells for pairing in pairings)
    return Summary(cells, path.stat().st_size, writer.written, writer.left_out, writer.notes)


def _choose(datasets: list[Dataset], names: Sequence[str]) -> tuple[dict[Address, Address], list[str]]:
    """Return the origin of each matrix to write, and what is left out."""
    stored: dict[Address, None] = {}
    for dataset in datasets:
        with dataset.opened():
            stored |= {
                Address(key, path): None for key, own in dataset.modalities.items() for path in own.matrices
            }
            stored |= {Address(None, path): None for path in dataset.global_matrices()}
    if names:
        chosen = _named_matrices(names, datasets)
    else:
        chosen = {address: address for address in stored if _in_every_source(address, datasets)}
    reason = "" if names else " (not in every source)"
    left_out = [f"{address}{reason}" for address in stored if address not in chosen.values()]
    left_out += dict.fromkeys(name for dataset in datasets for name in dataset.unread())
    if not any(target.modality is not None for target in chosen):
        problem = "no matrix in common" if len(datasets) > 1 else "no matrix of a modality to write"
        raise ValueError(f"There is {problem}. The sources hold: {listing(map(str, stored))}.")
    kept = {target.modality for target in chosen}
    dropped = dict.fromkeys(key for dataset in datasets for key in dataset.modalities if key not in kept)
    return chosen, left_out + [f"obs and var of {key}" for key in dropped]


def _is_mudata(path: Path, keys: list[str]) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".h5ad" and len(keys) > 1:
        raise ValueError(
            f"An h5ad holds one modality, and there are {listing(keys)}. Write {path.stem}.h5mu, or choose "
            f"one with --matrix {keys[0]}."
        )
    if suffix == ".h5mu" and keys == [NO_MODALITY]:
        raise ValueError(f"An h5mu needs named modalities. Write {path.stem}.h5ad, or give rna=PATH.")
    return suffix != ".h5ad" and keys != [NO_MODALITY]


def _n_rows(key: str | None, pairings: list[Pairing]) -> int:
    if key is None:
        return sum(pairing.n_cells for pairing in pairings)
    return sum(each.modalities[key].table.n_rows for each in pairings if key in each.modalities)


def _in_every_source(address: Address, datasets: Sequence[Dataset]) -> bool:
    """Return whether every source with the modality has the matrix, so that no zeros are made up."""
    holders = [address.holder(dataset) for dataset in datasets]
    if address.modality is None and None in holders:
        return False
    return all(address.path in own.matrices for own in holders if own is not None)


def _named_matrices(names: Sequence[str], datasets: Sequence[Dataset]) -> dict[Address, Address]:
    """Return the origin of each matrix to write, from names such as `layers/counts` and `X=layers/counts`."""
    chosen: dict[Address, Address] = {}
    for name in names:
        left, moves, right = name.partition("=")
        origin = resolve_matrices({left: right if moves else left}, datasets)[left]
        if origin.modality is None and not _in_every_source(origin, datasets):
            raise KeyError(f"Not every source has {origin}.")
        for dataset in datasets:
            own = origin.holder(dataset)
            if own is not None and origin.path not in own.matrices:
                own.open(origin.path)  # It raises, with the choices.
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


def _unnamed_parts(sources: Sequence[str | Mapping[str, str]]) -> list[str]:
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
