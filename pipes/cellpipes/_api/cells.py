"""`Cells`: choosing rows, with no matrix read."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, cast

import numpy as np
import torch
from numpy.typing import NDArray

from cellpipes._api.batches import Batches
from cellpipes._describe import describe_cells
from cellpipes._feeds import derive
from cellpipes._feeds.feeds import PlannedFeed, SamplerFeed, fetch
from cellpipes._feeds.selection import Selection
from cellpipes._formats.regions.inputs import Regions
from cellpipes._hints import ANNDATA_HINTS, Categories, with_hints
from cellpipes._imports import pd
from cellpipes._obs import choosing, ordering, results
from cellpipes._obs.assign import assign, check_edits
from cellpipes._obs.join import Keys, TableSource, joined_columns
from cellpipes._obs.ordering import Columns, Seed
from cellpipes._obs.results import Results
from cellpipes._plan.order import Order
from cellpipes._recipes.labels import require_one_coding
from cellpipes._runtime.seeding import cpu_by_default, resolve_seed
from cellpipes._stages.transforms import find_features
from cellpipes._statistics.qc import cell_qc
from cellpipes._statistics.variable import variable_features
from cellpipes._torch.nodes import pipe_over
from cellpipes._values.batch import BatchT

if TYPE_CHECKING:
    from anndata import AnnData


class Cells(Generic[BatchT]):
    """A choice of cells from a source. `open`, `concat`, `indexed` and `itemwise` make it.

    Every method returns a new object and leaves this one as it is. Masks, positions and weights are relative
    to these cells, and `len` counts them. Only `qc`, `highly_variable`, `cache` and `fetch` read a matrix.

    Queries and the arguments `by`, `stratify` and `balance` read any obs column on demand, and do not add it
    to the batches. Those three arguments also take a list of columns.

    Examples
    --------
    >>> import cellpipes.simulate
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(100))
    >>> train, test = cells.split(0.8)
    >>> len(cells), len(train), len(train.shuffle(seed=0).batch(32))
    (100, 80, 3)
    """

    def __init__(self, selection: Selection, order: Order | None = None) -> None:
        self._selection = selection
        self._order = order
        self._obs_as_read: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self._selection)

    def __repr__(self) -> str:
        return describe_cells(self._selection, self._order or Order())

    @functools.cached_property
    def obs(self) -> pd.DataFrame:
        """All obs columns of these cells, indexed by barcode. It is a copy, read on first use.

        Edits to the copy would reach no batch, so the next call on these cells raises. Use `assign` instead.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2]])))
        >>> cells.assign(age=[30, 40]).obs["age"].tolist()
        [30, 40]
        """
        self._obs_as_read = self._selection.obs()
        return self._obs_as_read.copy()

    @property
    def var(self) -> Mapping[str, pd.DataFrame]:
        """Each matrix's features, indexed by name.

        Examples
        --------
        >>> import cellpipes.simulate
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(100))
        >>> {key: len(features) for key, features in cells.select("atac", range(10)).var.items()}
        {'rna': 2000, 'atac': 10}
        """
        return self._selection.schema.var

    @property
    def measured(self) -> Mapping[str, NDArray[np.bool_]]:
        """For each matrix, a table of stacked datasets by features: whether that dataset has that feature.

        There is a row for each item of the list that was opened. A Census item has a row for each of its
        datasets.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> first = anndata.AnnData(np.float32([[1, 2]]), var={"var_names": ["CD3E", "CD4"]})
        >>> second = anndata.AnnData(np.float32([[3]]), var={"var_names": ["CD3E"]})
        >>> cellpipes.open([first, second], join="outer").measured["X"].tolist()
        [[True, True], [True, False]]
        """
        return self._selection.schema.measured

    @property
    def measured_row(self) -> Mapping[str, NDArray[np.int64]]:
        """For each matrix, the row of `measured` that holds for each of these cells.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> first = anndata.AnnData(np.float32([[1, 2]]), var={"var_names": ["CD3E", "CD4"]})
        >>> second = anndata.AnnData(np.float32([[3], [4]]), var={"var_names": ["CD3E"]})
        >>> cells = cellpipes.open([first, second], join="outer")
        >>> cells.measured["X"][cells.measured_row["X"]].tolist()
        [[True, True], [True, False], [True, False]]
        """
        return self._selection.measured_row()

    @property
    def categories(self) -> Mapping[str, pd.Index]:
        """For each coded column in the batches, the label of each code. To decode a batch, use `labels`.

        A subset keeps all labels, so that the parts of a split have the same codes.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> cells = cellpipes.indexed(np.arange(3)).assign(kind=["T", "T", "B"])
        >>> cells.subset([0, 1]).categories["kind"].tolist()
        ['B', 'T']
        """
        require_one_coding(self._selection, categories := self._selection.categories)
        return Categories(categories)

    @property
    def present(self) -> Mapping[str, NDArray[np.bool_]]:
        """For each matrix, whether each of these cells has it.

        Examples
        --------
        >>> import cellpipes.simulate
        >>> data = cellpipes.simulate.multiome(100)
        >>> cells = cellpipes.open({"rna": data["rna"], "atac": data["atac"][:60].copy()})
        >>> len(cells), int(cells.present["atac"].sum())
        (100, 60)
        """
        return self._selection.present()

    def labels(self, key: str, codes: Any) -> Any:
        """Return the label of each code. The code -1 gives a missing value.

        If a recipe has other codes, a code could mean either label. This and `categories` then raise after
        `Batches.apply`, and `apply` raises after them. Use `Batches.labels`.

        Parameters
        ----------
        key
            The batch key of a coded column.
        codes
            A flat list, array or tensor gives a `pandas.Categorical`. One code gives its label, and more
            dimensions give an array of objects.

        Examples
        --------
        >>> import cellpipes
        >>> cells = cellpipes.indexed([10, 20, 30]).assign(kind=["T", None, "B"])
        >>> cells.labels("kind", [1, -1, 0]).tolist()
        ['T', nan, 'B']
        """
        require_one_coding(self._selection, [key])
        return results.decode(self._selection.categories, key, codes)

    def positions(self, index: Any) -> NDArray[np.int64]:
        """Return `batch["index"]`, which counts rows of the whole source, as positions in these cells.

        Positions are what `obs.iloc`, `fetch` and `subset` take. A cell that is here several times gets its
        first position, and one that is not here raises.

        Parameters
        ----------
        index
            A batch's `batch["index"]`, or any list, array or tensor of such rows.

        Examples
        --------
        >>> import cellpipes.simulate
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(300)).subset([250, 7, 40])
        >>> cells.positions([40, 250]).tolist()
        [2, 0]
        """
        return results.positions_of(self._selection, index)

    def assign(self, /, **columns: Any) -> Cells[BatchT]:
        """Add columns to obs and to the batches, or replace them.

        A column that is replaced keeps its labels' codes, and new labels are added at the end. The batches of
        `indexed` and `itemwise` stay untouched.

        On a subset or a part of a split, a function is also called on all cells that were opened, so that all
        parts number its labels alike. If it fails there, or gives other labels, that raises.

        Parameters
        ----------
        **columns
            Each is one value, a value for every cell, a Series that is aligned by barcode, or a function of
            `obs`. A 2-D array or tensor, with a row for each cell, is copied and becomes a dense matrix of
            the batches.

        Examples
        --------
        >>> import cellpipes
        >>> cells = cellpipes.indexed([10, 20]).assign(drug=["b", "c"])
        >>> cells.assign(drug="a").categories["drug"].tolist()
        ['b', 'c', 'a']
        """
        self._check_edits(columns)
        selection = self._selection
        for name, values in columns.items():
            selection = assign(selection, name, values)
        return Cells(selection, self._order)

    def join(self, table: TableSource, *, on: Keys = None) -> Cells[BatchT]:
        """Add a table's columns, as `assign` does. Repeated keys or no match raise; a partial match warns.

        Parameters
        ----------
        table
            A DataFrame, a Series, or the path or URL of a CSV, TSV or parquet file.
        on
            The obs columns to match by, with `"barcode"` for the index, which is the default. A dict gives
            the table's name for each.

        Examples
        --------
        >>> import anndata, numpy as np, pandas as pd, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3]])))
        >>> donors = pd.DataFrame({"donor": ["b", "a"], "age": [60, 30]})
        >>> cells.assign(donor=["a", "b", "a"]).join(donors, on="donor").obs["age"].tolist()
        [30, 60, 30]
        """
        return self.assign(**joined_columns(self._selection, table, on))

    def subset(self, which: Any) -> Cells[BatchT]:
        """Keep some of the cells. It comes before `shuffle` or `sample`.

        In the batches, `index` still counts the rows of the whole source.

        Parameters
        ----------
        which
            A bool mask, positions (which may repeat), a slice, or a pandas query on obs, such as `"donor ==
            @name"`. A mask that is a Series is aligned by barcode.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3]])))
        >>> (batch,) = cells.assign(age=[30, 50, 70]).subset("age > 40").batch()
        >>> batch["index"].tolist()
        [1, 2]
        """
        self._require_unordered("subset")
        variables = choosing.callers_variables(which) if isinstance(which, str) else {}
        return Cells(self._selection.part(choosing.choose(self._selection, which, variables)))

    @with_hints
    def split(
        self,
        fractions: float | Sequence[float],
        *,
        by: Columns | None = None,
        stratify: Columns | None = None,
        seed: Seed = 0,
    ) -> tuple[Cells[BatchT], ...]:
        """Divide into disjoint parts that cover all cells. It comes before `shuffle` or `sample`.

        In `by` and `stratify`, the cells with no label count as one more group.

        Parameters
        ----------
        fractions
            Shares that sum to 1, or counts that sum to `len(self)`. One number `f` means `[f, 1 - f]`.
        by
            A column whose groups stay whole, so the shares are met only as well as the groups allow.
        stratify
            A column whose classes are shared out alike.
        seed
            An integer, a `torch.Generator` of any device, or None for a draw from torch's CPU generator.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> cells = cellpipes.indexed(np.arange(8)).assign(donor=list("aabbccdd"))
        >>> train, test = cells.split([0.75, 0.25], by="donor")
        >>> len(train), len(test), set(train.obs["donor"]) & set(test.obs["donor"])
        (6, 2, set())
        """
        self._require_unordered("split")
        parts = choosing.split(self._selection, fractions, by, stratify, resolve_seed(seed))
        return tuple(map(Cells, parts))

    def select(
        self, key: str, features: Any, *, missing: Literal["error", "zero"] = "error"
    ) -> Cells[BatchT]:
        """Narrow a matrix at the source, to these features in this order.

        Later stages see only these features, so `normalize` sums over them alone. To normalize over all
        features, put `Batches.select` after `normalize` instead.

        Parameters
        ----------
        key
            The batch key of the matrix.
        features, missing
            As in `Batches.select`.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1, 1, 2]])))
        >>> (batch,) = cells.select("X", [0, 1]).batch().normalize("X", 100)
        >>> batch["X"].tolist()
        [[50.0, 50.0]]
        """
        self._check_edits()
        matrix = choosing.matrix_of(self._selection, key, "select")
        sources, names, _ = find_features(key, matrix, features, missing)
        return Cells(derive.select(self._selection, key, matrix, sources, names), self._order)

    def map_features(self, key: str, to: Any, *, out: str | None = None) -> Cells[BatchT]:
        """Give a matrix's features new names. Those that get one name are summed, as rows are read.

        A feature that gets no name is dropped. New names come in the order of their first features.
        Where features are summed, `var` has a missing value in each column in which they differ.

        Parameters
        ----------
        key
            The batch key of the matrix.
        to
            A var column, a function of a name, a mapping or a Series from old names to new, or a table of
            (old, new) pairs. A feature that gets several names counts in full for each.
        out
            A key for the result, which then leaves `key` as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> adata = anndata.AnnData(np.float32([[1, 2, 4]]), var={"var_names": ["a.1", "b.1", "a.2"]})
        >>> cells = cellpipes.open(adata).map_features("X", lambda name: name.split(".")[0])
        >>> cells.var["X"].index.tolist(), cells.fetch([0])["X"].tolist()
        (['a', 'b'], [[5.0, 2.0]])
        """
        self._check_edits()
        choosing.matrix_of(self._selection, key, "map_features")
        return Cells(derive.map_features(self._selection, key, to, out), self._order)

    def map_regions(self, key: str, regions: Regions, *, out: str | None = None) -> Cells[BatchT]:
        """Add each peak's count to every region that it overlaps, as rows are read.

        With `cellpipes.regions.genes`, that is gene activity. A region that no peak of a cell's file overlaps
        is not `measured` in that cell.

        Parameters
        ----------
        key
            The batch key of the matrix.
        regions
            A DataFrame with `chrom`, `start` and `end`, the path of a BED file, or names such as
            `"chr1:100-600"`.
        out
            A key for the result, which then leaves `key` as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> adata = anndata.AnnData(np.float32([[1, 2]]), var={"var_names": ["chr1:0-50", "chr1:90-140"]})
        >>> cells = cellpipes.open(adata).map_regions("X", ["chr1:0-100", "chr1:100-200"])
        >>> cells.fetch([0])["X"].tolist()
        [[3.0, 2.0]]
        """
        self._check_edits()
        choosing.matrix_of(self._selection, key, "map_regions")
        return Cells(derive.map_regions(self._selection, key, regions, out), self._order)

    def mask(self, key: str, which: Any) -> Cells[BatchT]:
        """Take a modality from some cells, as after it failed QC. They keep their other modalities.

        Their rows are empty, `batch[key + "_present"]` is False, and statistics leave them out.

        Parameters
        ----------
        key
            A matrix. The other matrices of its modality, such as its layers, are masked too.
        which
            The cells that lose it, given as `subset` takes them.

        Examples
        --------
        >>> import cellpipes, cellpipes.simulate
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(300)).mask("atac", [1])
        >>> cells.fetch([0, 1])["atac_present"].tolist()
        [True, False]
        """
        self._check_edits()
        choosing.matrix_of(self._selection, key, "mask")
        variables = choosing.callers_variables(which) if isinstance(which, str) else {}
        positions = choosing.choose(self._selection, which, variables)
        return Cells(derive.mask(self._selection, key, positions), self._order)

    def qc(self, key: str, **groups: Any) -> pd.DataFrame:
        """Return scanpy's `n_genes_by_counts` and `total_counts` by barcode, or NaN for a cell without `key`.

        Parameters
        ----------
        key
            The batch key of the matrix.
        **groups
            Each adds the columns `total_counts_<group>` and `pct_counts_<group>`. A group is a prefix of
            feature names, a tuple of prefixes, or features as `select` takes them.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> adata = anndata.AnnData(np.float32([[9, 1], [1, 3]]), var={"var_names": ["CD4", "MT-CO1"]})
        >>> cells = cellpipes.open(adata)
        >>> qc = cells.qc("X", mt="MT-")
        >>> qc["pct_counts_mt"].tolist(), len(cells.subset(qc["pct_counts_mt"] < 20))
        ([10.0, 75.0], 1)
        """
        choosing.matrix_of(self._selection, key, "qc")
        return cell_qc(self._selection, key, groups)

    def highly_variable(
        self,
        key: str,
        n: int = 2000,
        *,
        flavor: Literal["seurat_v3", "seurat", "cell_ranger"] = "seurat_v3",
        batch: Columns | None = None,
    ) -> pd.Index:
        """Return the `n` most variable features in stored order, as `scanpy.pp.highly_variable_genes` picks.

        Parameters
        ----------
        key
            The batch key of a matrix of raw counts.
        n
            The number of features to choose.
        flavor
            Each takes raw counts. "seurat" and "cell_ranger" normalize them to 10,000 and log them first.
        batch
            A column. Features are scored within each of its groups, so that batch effects do not count.

        Examples
        --------
        >>> import cellpipes.simulate
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(1000, n_genes=300, n_peaks=50))
        >>> genes = cells.highly_variable("rna", 50)
        >>> next(iter(cells.batch(100).normalize("rna").select("rna", genes)))["rna"].shape
        (100, 50)
        """
        self._check_edits()
        choosing.matrix_of(self._selection, key, "highly_variable")
        table = variable_features(self._selection, key, choosing.positive(n, "n"), flavor, batch)
        return table.index[table["highly_variable"].to_numpy()]

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, device: torch.device | str | int | None = None
    ) -> Cells[BatchT]:
        """Read these cells' matrices once, and keep them packed. The batches stay the same.

        It comes before `shuffle` or `sample`. To keep only the features that a pipe uses, see
        `Batches.cache`.

        Parameters
        ----------
        path
            A folder in which to keep them, for later runs and other ranks too. By default they are kept in
            memory, which workers share.
        device
            A device on which to keep them. Batches are then made and delivered there. Among several GPUs,
            "cuda" means the one that is current when a loader runs.

        Raises
        ------
        MemoryError, OSError
            If they will not fit. The message gives the size needed.

        Examples
        --------
        >>> import cellpipes.simulate
        >>> train, test = cellpipes.open(cellpipes.simulate.multiome(300)).cache().split(0.8)
        >>> next(iter(train.shuffle(seed=0).batch(64).densify()))["rna"].shape
        torch.Size([64, 2000])
        """
        self._require_unordered("cache")
        with cpu_by_default():
            return Cells(derive.cache(derive.with_matrices(self._selection, "cache"), path, device))

    @with_hints
    def shuffle(
        self,
        seed: Seed = None,
        *,
        block: int | Literal["auto"] = "auto",
        window: int | Literal["auto"] = "auto",
    ) -> Cells[BatchT]:
        """Visit the cells in a new order each epoch. A pipe has at most one of `shuffle` and `sample`.

        Parameters
        ----------
        seed
            An integer, or a `torch.Generator` of any device. By default it is a draw from torch's CPU
            generator, and all ranks use rank 0's draw.
        block
            1 is a uniform permutation. Otherwise runs of this many rows are read.
        window
            The number of cells within which those runs are mixed.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> loader = cellpipes.indexed(np.arange(100)).shuffle(seed=0).batch(100).loader()
        >>> (first,), (second,) = loader, loader
        >>> first.tolist() == second.tolist(), sorted(first) == sorted(second)
        (False, True)
        """
        self._require_unordered("shuffle")
        return Cells(self._selection, ordering.shuffle_order(self._selection, seed, block, window))

    @with_hints
    def sample(
        self,
        n: int | None = None,
        *,
        weights: Any = None,
        balance: Columns | None = None,
        shares: Mapping[Any, float] | pd.Series | None = None,
        replace: bool = True,
        seed: Seed = None,
    ) -> Cells[BatchT]:
        """Draw cells at random in each epoch. A pipe has at most one of `shuffle` and `sample`.

        Parameters
        ----------
        n
            The number of draws in an epoch, over all ranks. By default it is the number of cells.
        weights
            Each cell's relative chance, or the name of a column that holds it.
        balance
            A column whose classes get equal chances. With `weights`, those apply within each class.
            A cell with no label raises.
        shares
            Each label of `balance` with its relative share of the draws, in place of equal ones. With several
            columns, a label is a tuple.
        replace
            If False, no cell comes again until its whole class has come, in this epoch or in later ones.
        seed
            As in `shuffle`.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> cells = cellpipes.indexed(np.arange(6)).assign(study=list("aabbbb"))
        >>> mix = cells.sample(8, balance="study", shares={"a": 0.5, "b": 0.5}, replace=False)
        >>> sorted(next(iter(mix.batch(8))).tolist())
        [0, 0, 1, 1, 2, 3, 4, 5]
        """
        self._require_unordered("sample")
        order = ordering.sample_order(self._selection, n, weights, balance, shares, bool(replace), seed)
        return Cells(self._selection, order)

    @with_hints
    def batch(
        self, size: int = 256, *, drop_last: bool = False, min_size: int = 1, by: Columns | None = None
    ) -> Batches[BatchT]:
        """Cut into batches, each fetched in one go.

        Parameters
        ----------
        size, min_size
            The most and fewest cells in a batch, on each rank. The last batches are evened out to fit.
        drop_last
            Drop an incomplete last step instead; with `by`, each group's incomplete batch.
        by
            A column. Each batch stays within one of its groups, and a shuffle interleaves the groups. The
            cells with no label count as one more group.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> cells = cellpipes.indexed(np.arange(5))
        >>> [len(batch) for batch in cells.batch(4)], [len(batch) for batch in cells.batch(4, min_size=2)]
        ([4, 1], [3, 2])
        """
        self._check_edits()
        plan = ordering.plan_batches(self._selection, self._order, size, min_size, by, bool(drop_last))
        return Batches(pipe_over(PlannedFeed(self._selection, plan), ()))

    @with_hints
    def batch_sets(self, sets: int, size: int, *, by: Columns, drop_last: bool = False) -> Batches[BatchT]:
        """Cut into batches of `sets` sets of exactly `size` cells, end to end, each from one group of `by`.

        A shuffle makes new sets each epoch. Every cell comes at least once: a short set is filled by drawing
        again from its group, and `batch["repeat"]` marks the fillers. Only the last step may have fewer sets.
        A cell with no label in `by` raises.

        Parameters
        ----------
        sets
            The number of sets in a batch, on each rank.
        size
            The number of cells in a set.
        by
            The column whose groups the sets come from.
        drop_last
            Drop each group's short set and an incomplete last step instead.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3]])))
        >>> (batch,) = cells.assign(drug=["a", "a", "b"]).batch_sets(2, 2, by="drug")
        >>> batch["index"].view(2, 2).tolist(), batch["repeat"].tolist()
        ([[0, 1], [2, 2]], [False, False, False, True])
        """
        self._check_edits()
        plan = ordering.plan_sets(self._selection, self._order, sets, size, by, bool(drop_last))
        return Batches(pipe_over(PlannedFeed(self._selection, plan), ()))

    def batch_from(self, sampler: Iterable[Any]) -> Batches[BatchT]:
        """Make a batch of each list of positions that a sampler gives.

        Parameters
        ----------
        sampler
            A `BatchSampler`, a datapipe, or a list of lists of positions. Each rank iterates its own sampler,
            whose `set_epoch` is called if it has one.

        Examples
        --------
        >>> import numpy as np, cellpipes
        >>> cells = cellpipes.indexed(np.array([10, 20, 30]))
        >>> [batch.tolist() for batch in cells.batch_from([[2, 0], [1]])]
        [[30, 10], [20]]
        """
        ordering.check_sampler(self._order, sampler)
        self._check_edits()
        return Batches(pipe_over(SamplerFeed(self._selection, sampler, resolve_seed(None)), ()))

    def fetch(self, positions: Any) -> BatchT:
        """Read one batch now. It is safe inside `.map`, on workers too.

        Parameters
        ----------
        positions
            The cells to read, in this order. To fetch a batch's cells again, pass
            `cells.positions(batch["index"])`, since `index` counts the rows of the whole source.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[10], [20], [30]])))
        >>> batch = cells.subset([1, 2]).fetch([0])
        >>> batch["X"].tolist(), batch["index"].tolist()
        ([[20.0]], [1])
        """
        chosen = choosing.locate(self._selection, positions)
        with cpu_by_default():
            return cast(BatchT, fetch(self._selection, chosen))

    def collect(self, outputs: Any, index: Any, *, fill: object = ...) -> Any:
        """Put per-batch outputs in the order of `obs`, as one numpy array.

        Parameters
        ----------
        outputs
            A tensor or array for each batch. A list of dicts, or a dict of lists, gives a dict of arrays.
        index
            Each batch's `batch["index"]`. Repeats raise, and so do gaps unless there is a `fill`.
        fill
            The value of cells that have no output, or a dict with one for each key. The type widens if it
            cannot hold that value.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3]])))
        >>> batches = list(cells.shuffle(seed=0).batch(2))
        >>> cells.collect([b["X"] * 10 for b in batches], [b["index"] for b in batches]).tolist()
        [[10.0], [20.0], [30.0]]
        """
        return results.collect(self._selection.rows_at(np.arange(len(self))), outputs, index, fill)

    def to_anndata(
        self, *, obs: Results | pd.DataFrame | pd.Series | None = None, obsm: Results | None = None
    ) -> AnnData:
        """Return an AnnData of these cells' obs and the given results, with no matrix.

        Parameters
        ----------
        obs, obsm
            Each maps names to arrays or tensors in the order of the cells, as `collect` gives them, or to
            pandas objects, which are aligned by barcode.

        Examples
        --------
        >>> import numpy as np, cellpipes.simulate
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(100))
        >>> adata = cells.to_anndata(obsm={"X_model": np.zeros((100, 8))})
        >>> adata.obsm["X_model"].shape, "cell_type" in adata.obs
        ((100, 8), True)
        """
        self._check_edits()
        return results.to_anndata(self._selection, obs, obsm)

    def _check_edits(self, adopted: Collection[str] = ()) -> None:
        if "obs" in vars(self):
            check_edits(self.obs, self._obs_as_read, adopted)

    def _require_unordered(self, method: str) -> None:
        self._check_edits()
        ordering.require_unordered(self._order, method)

    if not TYPE_CHECKING:  # Type checkers should still see these mistakes.

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in vars(Batches):
                raise AttributeError(f".{name}() works on batches: write .batch(256).{name}(...).")
            if name in ANNDATA_HINTS:
                raise AttributeError(f"Cells have no .{name}. {ANNDATA_HINTS[name]}")
            return object.__getattribute__(self, name)  # Raises the first error again, also a property's.

        def __getitem__(self, which: Any) -> NoReturn:
            raise TypeError(
                "Cells cannot be indexed or iterated. Iterate over .batch(256), choose cells with "
                ".subset(...), or read some now with .fetch(positions)."
            )
