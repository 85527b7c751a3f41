"""Write any sources as one uncompressed CSR h5ad or h5mu."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cellpipes._catalog.inputs import read_datasets
from cellpipes._catalog.open import Address
from cellpipes._catalog.options import fills_gaps
from cellpipes._catalog.pairing import Pairing, pair
from cellpipes._errors import listing
from cellpipes._formats.contract import NO_MODALITY, Dataset
from cellpipes._formats.long_lists import opening_list
from cellpipes._matrix.convert import converting_on_disk
from cellpipes._repack import choose, layouts, mudata
from cellpipes._repack.anndata import Writer
from cellpipes._repack.destination import check_destination, new_hdf5, staged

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
    missing_chunks: str = "error",
    overwrite: bool = False,
) -> Summary:
    """Stack `sources`, each a path or a dict of modalities, into a new file."""
    paths = [path for each in sources for path in ([each] if isinstance(each, str) else each.values())]
    path = check_destination(destination, paths, overwrite=overwrite)
    datasets = read_datasets(list(sources), fills_gaps(missing_chunks))
    writer = Writer(join, var_names, bool(matrices), bar)
    chosen = _choose(writer, datasets, matrices)
    writer.left_out += choose.unnamed_parts(sources)
    keys = list(dict.fromkeys(target.modality for target in chosen if target.modality is not None))
    is_mudata = _is_mudata(path, keys)
    kept = [
        replace(dataset, modalities={k: dataset.modalities[k] for k in keys if k in dataset.modalities})
        for dataset in datasets
    ]
    writer.left_out += [
        f"{dataset.name} (it lacks {listing(keys)})" for dataset in kept if not dataset.modalities
    ]
    datasets = [dataset for dataset in kept if dataset.modalities]

    with (
        staged(path, overwrite=overwrite) as draft,
        converting_on_disk(draft.parent, _CONVERTED_BYTES // len(datasets)),
        opening_list(len(datasets)),
    ):
        with new_hdf5(draft, mudata.HEADER_BYTES if is_mudata else 0) as file:
            pairings = [pair(dataset) for dataset in datasets]
            bar.reset(sum(_n_rows(origin.modality, pairings) for origin in chosen.values()))
            write = layouts.write_mudata if is_mudata else layouts.write_anndata
            write(writer, file, datasets, pairings, chosen, keys)
            writer.check_var_names()
        if is_mudata:
            mudata.write_header(draft, version("cellpipes"))
    for pairing in pairings:
        table, rows = pairing.global_part or (None, None)
        if table is not None and rows is not None and (lost := table.n_rows - np.count_nonzero(rows >= 0)):
            writer.left_out.append(f"{lost:,} cells of {pairing.name} that have no matrix here")
    cells = sum(pairing.n_cells for pairing in pairings)
    return Summary(cells, path.stat().st_size, writer.written, writer.left_out, writer.notes)


def _choose(writer: Writer, datasets: list[Dataset], names: Sequence[str]) -> dict[Address, Address]:
    """Return the origin of each matrix to write, and note what is left out."""
    stored = choose.stored_matrices(datasets)
    if names:
        chosen = choose.named_matrices(names, datasets)
    else:
        chosen = {address: address for address in stored if choose.in_every_source(address, datasets)}
    reason = "" if names else " (not in every source)"
    writer.left_out += [f"{address}{reason}" for address in stored if address not in chosen.values()]
    writer.left_out += dict.fromkeys(name for dataset in datasets for name in choose.other_parts(dataset))
    if not any(target.modality is not None for target in chosen):
        problem = "no matrix in common" if len(datasets) > 1 else "no matrix of a modality to write"
        raise ValueError(f"There is {problem}. The sources hold: {listing(map(str, stored))}.")
    kept = {target.modality for target in chosen}
    dropped = dict.fromkeys(key for dataset in datasets for key in dataset.modalities if key not in kept)
    writer.left_out += [f"obs and var of {key}" for key in dropped]
    return chosen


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
