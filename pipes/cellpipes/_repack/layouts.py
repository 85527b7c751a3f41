"""Lay stacked sources out as an AnnData or as a MuData."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import h5py
import numpy as np
import pandas as pd

from cellpipes._catalog.open import Address
from cellpipes._catalog.pairing import Pairing
from cellpipes._formats.contract import Dataset
from cellpipes._formats.tables import read_names
from cellpipes._repack import mudata
from cellpipes._repack.anndata import Writer
from cellpipes._repack.tables import mapping
from cellpipes._types import Array


def _within(chosen: dict[Address, Address], key: str | None) -> dict[str, Address]:
    return {target.path: origin for target, origin in chosen.items() if target.modality == key}


def _index(names: Sequence[Array], suffixes: Sequence[str], titles: set[str | None]) -> pd.Index:
    joined = np.concatenate([own + end if end else own for own, end in zip(names, suffixes, strict=True)])
    return pd.Index(joined, dtype=object, name=titles.pop() if len(titles) == 1 else None)


def write_anndata(
    writer: Writer,
    file: h5py.File,
    datasets: list[Dataset],
    pairings: list[Pairing],
    chosen: dict[Address, Address],
    keys: list[str],
) -> None:
    (key,) = keys
    parts = [dataset.modalities[key] for dataset in datasets]
    tables = [part.obs for part in parts]
    barcodes = _index([read_names(t) for t in tables], [""] * len(parts), {t.index_name for t in tables})
    # A MuData's global columns come along, where the modality has none of that name.
    alone = [pairing.cells_of(key) for pairing in pairings]
    names = dict.fromkeys(name for table in tables for name in table.columns)
    global_part = [name for each in alone if each.global_part for name in each.global_part.table.columns]
    names |= dict.fromkeys([name for name in global_part if name.removeprefix(f"{key}:") not in names])
    columns = chain.from_iterable(
        writer.columns(
            [
                replace(p, global_part=None) if name in t.columns else p
                for p, t in zip(alone, tables, strict=True)
            ],
            [name],
        )
        for name in names
    )
    writer.anndata(file, parts, _within(chosen, key), barcodes, columns)
    for origin in _within(chosen, None).values():
        writer.left_out.append(f"the global {origin} (it needs an h5mu)")
        writer.bar.update(len(barcodes))


def _apart(datasets: list[Dataset], pairings: list[Pairing]) -> tuple[list[Dataset], list[Pairing]]:
    """Make a source of each modality whose cells are not those of others that have the same barcodes."""
    sources = []
    for dataset, pairing in zip(datasets, pairings, strict=True):
        n_rows = sum(own.obs.n_rows for own in dataset.modalities.values())
        if dataset.axis == 1 and n_rows == pairing.n_cells:
            sources += [
                (replace(dataset, modalities={key: own}), pairing.cells_of(key))
                for key, own in dataset.modalities.items()
            ]
        else:
            sources.append((dataset, pairing))
    return [dataset for dataset, _ in sources], [pairing for _, pairing in sources]


def write_mudata(
    writer: Writer,
    file: h5py.File,
    datasets: list[Dataset],
    pairings: list[Pairing],
    chosen: dict[Address, Address],
    keys: list[str],
) -> None:
    if len(datasets) > 1:
        datasets, pairings = _apart(datasets, pairings)
    names = [pairing.barcodes() for pairing in pairings]
    suffixes = [""] * len(datasets)
    if len(datasets) > 1 and pd.Index(np.concatenate([pd.unique(own) for own in names])).has_duplicates:
        suffixes = [f"-{i}" for i in range(len(datasets))]
        writer.notes.append(
            "Barcodes repeat between the sources, and an h5mu pairs cells by them, so each now ends in its "
            f"source's number, from -0 to {suffixes[-1]}."
        )
    features = {}
    for key in keys:
        parts = [dataset.modalities[key] for dataset in datasets if key in dataset.modalities]
        ends = [end for dataset, end in zip(datasets, suffixes, strict=True) if key in dataset.modalities]
        index = _index(
            [read_names(part.obs) for part in parts], ends, {part.obs.index_name for part in parts}
        )
        group = file.create_group(f"mod/{key}")
        features[key] = writer.anndata(group, parts, _within(chosen, key), index, writer.own_columns(parts))

    barcodes = _index(
        names, suffixes, {dataset.global_part.obs.index_name for dataset in datasets if dataset.global_part}
    )
    writer.table(file, "obs", barcodes, mudata.global_columns(writer, pairings))
    mapping(file, "obsm")
    global_part = [dataset.global_part for dataset in datasets if dataset.global_part is not None]
    rows = [pairing.global_part and pairing.global_part.rows for pairing in pairings]
    for path, origin in _within(chosen, None).items():
        if any(p.unclear_barcode is not None for p in pairings) or any(
            r is not None and r.min(initial=0) < 0 for r in rows
        ):
            writer.left_out.append(f"{origin} (it does not have one row for each cell)")
            writer.bar.update(len(barcodes))
        else:
            writer.obsm(file, path, origin, global_part, rows, barcodes)
    axes = {dataset.axis for dataset in datasets}
    obs_rows = {key: mudata.rows_in(key, pairings) for key in keys}
    mudata.write_frame(writer, file, datasets, obs_rows, features, axes.pop() if len(axes) == 1 else 0)
