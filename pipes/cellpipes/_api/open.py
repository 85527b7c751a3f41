"""The sources of `Cells`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from torch.utils.data import default_collate

from cellpipes._api.cells import Cells
from cellpipes._catalog.open import open_catalog
from cellpipes._feeds import concat as stacking
from cellpipes._feeds.selection import Selection
from cellpipes._formats.regions.inputs import Regions
from cellpipes._hints import with_hints
from cellpipes._imports import pd
from cellpipes._io.urls import using_storage_options
from cellpipes._stages.readers import DatasetReader
from cellpipes._values.batch import Batch

Join: TypeAlias = Literal["inner", "outer"] | None
VarNames: TypeAlias = "str | Callable[[str], str | None] | Mapping[str, str] | pd.Series | None"


@with_hints
def open(
    data: Any,
    *,
    matrices: Mapping[str, str] | Sequence[str] | str | None = None,
    obs: Mapping[str, str] | Sequence[str] | str = (),
    join: Join | Mapping[str, Join] = None,
    var_names: VarNames | Sequence[VarNames] = None,
    duplicates: Literal["error", "sum"] = "error",
    peaks: Literal["merge", "exact"] | Regions | None = None,
    fragments: bool = False,
    source: str | Mapping[str, Sequence[str]] | None = None,
    categories: Mapping[str, Sequence[Any]] | None = None,
    unknown: Literal["error", "missing"] = "error",
    missing_chunks: Literal["error", "fill"] = "error",
    storage_options: Mapping[str, Any] | None = None,
) -> Cells[Batch]:
    """Open single-cell data where it is, reading only what is named.

    Parameters
    ----------
    data
        A path, URL or `UPath` (h5ad, h5mu, zarr, 10x, parquet), an AnnData, a MuData, a TileDB-SOMA
        `Experiment` or axis query, or a source from `cellpipes.formats`. A list of these stacks cells, and a
        dict such as `{"rna": a, "atac": b}` pairs modalities by barcode. A glob such as `"atlas/*.h5ad"`
        stands for the list of its matches, in natural order.
    matrices
        Batch key to element, such as `"layers/counts"`, `"raw/X"`, `"obsm/protein"` or
        `"rna/layers/counts"`. By default `X`, or each modality's `X` under the modality's name.
    obs
        Columns to put in each batch; `{key: column}` renames, and `"rna:cell_type"` names a modality's.
    join
        How to match stacked files whose features differ. A dict gives a join for each modality.
    var_names
        The var column to match features by, instead of their names; or a function or a mapping that gives
        a feature's new name from its old one. A list has one for each item. A feature that gets no new name
        keeps its own.
    duplicates
        With `"sum"`, a file's features of one name are added up.
    peaks
        For features that are intervals. Regions: map every file onto them. `"merge"`: map every file onto
        the merged peaks of all, to which `join` then applies. `"exact"`: match by name. By default, files
        whose peaks mostly overlap without being equal are refused.
    fragments
        For the folders of Cell Ranger ARC and ATAC: count `atac` anew from each folder's fragments, into the
        regions of `peaks`. Every region is then measured in every sample. It needs the extra `fragments`.
    source
        The name of a new column that tells which list item each cell came from, by its path.
        `{name: labels}` gives each item a label of your own.
    categories
        Column to labels, to fix the codes.
    unknown
        Whether a label outside `categories` raises, or gets the code -1.
    missing_chunks
        Whether a chunk of a zarr store or an HDF5 file that may have been lost raises, or is read as the
        array's fill value, which is usually 0. Pass `"fill"` only for data that you know to be whole.
    storage_options
        For the fsspec filesystem of each URL, such as `{"anon": True}`; or for each protocol, as in
        `{"s3": {...}, "https": {...}}`. A `UPath`'s own take precedence.

    Examples
    --------
    >>> import cellpipes.simulate
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(300), obs=["cell_type"])
    >>> next(iter(cells.shuffle(seed=0).batch(256).densify()))["rna"].shape
    torch.Size([256, 2000])
    """
    with using_storage_options(storage_options):
        catalog = open_catalog(
            data,
            matrices=matrices,
            obs=obs,
            join=join,
            var_names=var_names,
            duplicates=duplicates,
            peaks=peaks,
            fragments=fragments,
            source=source,
            categories=categories,
            unknown=unknown,
            missing_chunks=missing_chunks,
        )
    return Cells(Selection(catalog, catalog.n_cells))


@with_hints
def concat(
    parts: Iterable[Cells[Batch]] | Mapping[Any, Cells[Batch]],
    *,
    join: Join | Mapping[str, Join] = None,
    peaks: Literal["merge", "exact"] | Regions | None = None,
    source: str | Mapping[str, Sequence[str]] | None = None,
) -> Cells[Batch]:
    """Stack cells that were opened apart, as `open` stacks files. No values are copied.

    Each part keeps its own matrices, columns, subset, masks, cache and mapped features. Matrices and columns
    are matched by batch key, and labels by name. `batch["index"]` numbers the stacked rows.

    Parameters
    ----------
    parts
        A list or a dict of `Cells`.
    join, peaks
        As in `open`.
    source
        The name of a new column that tells which part each cell came from. A dict's keys are its labels.

    Examples
    --------
    >>> import cellpipes, cellpipes.simulate
    >>> first = cellpipes.open(cellpipes.simulate.multiome(300)).subset(slice(100))
    >>> second = cellpipes.open(cellpipes.simulate.multiome(200), matrices="rna")
    >>> cells = cellpipes.concat({"a": first, "b": second}, source="study")
    >>> len(cells), int(cells.present["atac"].sum()), cells.categories["study"].tolist()
    (300, 100, ['a', 'b'])
    """
    labels, listed = stacking.listed_parts(parts, Cells)
    for part in listed:
        part._check_edits()
        if part._order is not None:
            raise ValueError(f"Stack cells before their order: write concat(parts).{part._order.kind}(...).")
    return Cells(stacking.concat([part._selection for part in listed], labels, join, peaks, source))


@with_hints
def indexed(dataset: Any) -> Cells:
    """Use a dataset that takes many indices at once.

    Parameters
    ----------
    dataset
        An object with a length. `dataset[indices]` is called once for each batch with an int64 array, and
        what it returns is the batch, untouched. An object with no `__getitem__` may have `__getitems__` or
        `__call__` instead.

    Examples
    --------
    >>> import numpy as np, cellpipes
    >>> [batch.tolist() for batch in cellpipes.indexed(np.arange(5) * 10).batch(3)]
    [[0, 10, 20], [30, 40]]
    """
    reader = DatasetReader(dataset, None)
    return Cells(Selection(reader, reader.n_rows))


@with_hints
def itemwise(dataset: Any, collate: Callable[[list[Any]], Any] = default_collate) -> Cells:
    """Use an ordinary map-style dataset, which gives one item at a time.

    Parameters
    ----------
    dataset
        An object with a length and `__getitem__`. Its `__getitems__` is used if it has one.
    collate
        Makes a batch of a list of items.

    Examples
    --------
    >>> import cellpipes
    >>> list(cellpipes.itemwise([1, 2, 3]).batch(2))
    [tensor([1, 2]), tensor([3])]
    """
    reader = DatasetReader.itemwise(dataset, collate)
    return Cells(Selection(reader, reader.n_rows))
