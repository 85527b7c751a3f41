"""What a MuData has beside its modalities: the global tables, and the maps from them to each modality."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from cellpipes._catalog.pairing import Pairing
from cellpipes._formats.contract import Dataset
from cellpipes._repack.anndata import Writer
from cellpipes._repack.tables import mapping, tag, write_array
from cellpipes._types import Array

HEADER_BYTES = 512


def write_header(path: Path, version: str) -> None:
    """Fill the user block, without which mudata warns."""
    with path.open("r+b") as file:
        file.write(f"MuData (format-version=0.1.0;creator=cellpipes;creator-version={version})".encode())


def rows_in(modality: str, pairings: Sequence[Pairing]) -> Array:
    """Return each cell's row in the stacked modality, or -1."""
    found, start = [], 0
    for pairing in pairings:
        if modality not in pairing.modalities:
            found.append(np.full(pairing.n_cells, -1))
            continue
        table, rows = pairing.modalities[modality]
        rows = np.arange(pairing.n_cells) if rows is None else rows.astype(np.int64)
        found.append(np.where(rows < 0, -1, rows + start))
        start += table.n_rows
    return np.concatenate(found)


def global_columns(writer: Writer, pairings: Sequence[Pairing]) -> Iterator[tuple[str, pd.Series]]:
    """Return the global columns. A source that has one only in its modalities supplies it from there."""
    return writer.columns(
        pairings, (n for each in pairings if each.global_part for n in each.global_part.table.columns)
    )


def write_frame(
    writer: Writer,
    file: h5py.File,
    datasets: Sequence[Dataset],
    obs_rows: dict[str, Array],
    features: dict[str, pd.Index],
    axis: int,
) -> None:
    """Write the attributes, the global var, and the maps and masks of both axes."""
    tag(file, "MuData").attrs.update({"axis": axis, "encoder": "cellpipes"})
    file["mod"].attrs["mod-order"] = list(features)
    for name in ("obsp", "uns", "varp"):
        mapping(file, name)

    names = pd.Index(np.concatenate([own.to_numpy(object) for own in features.values()]), dtype=object)
    # Features of one name are one feature where the modalities share that axis.
    merges = axis != 0 and all(own.is_unique for own in features.values())
    places, distinct = pd.factorize(names) if merges else (np.arange(len(names)), names)
    var_rows, start = {}, 0
    for key, own in features.items():
        var_rows[key] = np.full(len(distinct), -1)
        var_rows[key][places[start : start + len(own)]] = np.arange(len(own))
        start += len(own)
    var = _global_var(writer, datasets, distinct)
    writer.table(file, "var", var.index, var.items())

    for table, maps in (("obs", obs_rows), ("var", var_rows)):
        for key, rows in maps.items():
            write_array(mapping(file, f"{table}map"), key, (rows + 1).astype(np.uint32))
            write_array(mapping(file, f"{table}m"), key, rows >= 0)


def _global_var(writer: Writer, datasets: Sequence[Dataset], names: pd.Index) -> pd.DataFrame:
    """Describe each feature as the first source that has it does."""
    frames = []
    for dataset in datasets:
        table = dataset.global_part.var() if dataset.global_part else None
        if table is not None and table.columns:
            frame = table.frame()
            if frame.index.equals(names):
                return frame
            frames.append(frame)
    if not frames:
        return pd.DataFrame(index=names)
    if writer.var_names is not None or not all(frame.index.is_unique for frame in frames):
        writer.left_out.append("the columns of the global var (its features cannot be matched by name)")
        return pd.DataFrame(index=names)
    joined = pd.concat(frames)
    return joined[~joined.index.duplicated()].reindex(names)
