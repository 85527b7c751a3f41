"""`Batches`: a datapipe with our stages as methods."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from cellpipes._api.describe import describe_batches
from cellpipes._api.hints import MISUSE_HINTS, with_hints
from cellpipes._api.loader import Loader
from cellpipes._catalog.open import Names
from cellpipes._engine.ranks import Sharding
from cellpipes._engine.stage import Stage
from cellpipes._imports import pd
from cellpipes._narrow.cache import cache_pipe
from cellpipes._partners import neighbors, pair
from cellpipes._recipes.apply import apply_recipe
from cellpipes._recipes.save import recipe_of
from cellpipes._rowpass import instructions as codes
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.downsample import DownsampleStage
from cellpipes._stages.schema import RandomStage
from cellpipes._stages.transforms import DensifyStage, ElementwiseStage, OneMatrixStage, SelectStage
from cellpipes._stages.user import AttachStage, MapStage
from cellpipes._statistics.components import Components, project
from cellpipes._statistics.features import feature_statistics
from cellpipes._statistics.logged import warn_if_logged
from cellpipes._statistics.pca import pca
from cellpipes._statistics.stages import ClrStage, NormalizeStage, ScaleStage, TfidfStage
from cellpipes._tokens.bin import BinStage
from cellpipes._tokens.tokenize import MaskTokensStage, TokenizeStage
from cellpipes._torch import datapipes
from cellpipes._torch.dataloader2 import HAS_DATALOADER2
from cellpipes._torch.datapipes import DFIterDataPipe, IterDataPipe
from cellpipes._torch.dataset import PipeDataset
from cellpipes._torch.nodes import (
    DescribedNode,
    SourceNode,
    StageNode,
    feed_of,
    flatten,
    require_like_sources,
    schema_of,
    stages_of,
)
from cellpipes._values import pinning
from cellpipes._values.batch import BatchT

if TYPE_CHECKING:
    from anndata import AnnData
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from cellpipes._api.cells import Cells

H = TypeVar("H", bound=pinning.Handler)
R = TypeVar("R")

# Far above what hides any delay. An endless pipe fills the whole buffer.
_MOST_PREFETCHED = 100_000
# The third-party stages that the manual shows, which completion offers beside ours.
_USUAL_STAGES = ("concat", "cycle", "filter", "header", "mux")


class Batches(StageNode, Generic[BatchT]):
    """An `IterDataPipe` of batches. Each stage returns a new pipe, and leaves this one as it is.

    Parameters
    ----------
    pipe
        Any `IterDataPipe`, to which this adds our stages. `Cells.batch` makes one for you.
    """

    def __init__(self, pipe: IterDataPipe[Any]) -> None:
        schema_of(pipe)
        super().__init__(pipe)

    def __repr__(self) -> str:
        return describe_batches(self)

    __str__ = __repr__

    def __dir__(self) -> list[str]:
        """Leave out torch's own machinery, and the hundred stages that torchdata registers."""
        inherited = {name for name in dir(StageNode) if not name.startswith("_")} - {
            *vars(Batches),
            "set_epoch",
        }
        usual = IterDataPipe.functions.keys() & _USUAL_STAGES
        return sorted({*object.__dir__(self)} - inherited | usual)

    @property
    def var(self) -> Mapping[str, pd.DataFrame]:
        """Each matrix's features at this stage, indexed by name."""
        return schema_of(self).var

    @property
    def measured(self) -> Mapping[str, NDArray[np.bool_]]:
        """For each matrix, a table of stacked datasets by features: False where zeros stand in."""
        return schema_of(self).measured

    def pair(
        self,
        partners: Cells,
        *,
        on: str | Sequence[str],
        fallback: str | Sequence[str] | None = None,
        fixed: bool = False,
        prefix: str = "control",
    ) -> Batches[BatchT]:
        """Add to each cell a random one of `partners` that agrees in the `on` columns.

        Its matrices, columns and index come as `control_X`, `control_index` and so on. Earlier stages do not
        transform them. Its features and labels are matched to the cells' by name. A cell that has no partner
        raises now.

        Parameters
        ----------
        fallback
            Other columns, by which the cells are matched that have no partner by `on`.
        fixed
            Keep each cell's partner in all epochs, and use all of a group's partners before any twice.
        """
        return Batches(pair.pair(self, partners, on, fallback, fixed, prefix))

    def neighbors(self, graph: Any, k: int, *, prefix: str = "neighbor") -> Batches[BatchT]:
        """Draw `k` of each cell's neighbours, and add them as `k` rows of `neighbor_X` and so on.

        Only these cells are drawn, none twice. Where there are fewer, `neighbor_mask` is False and the
        row is empty.

        Parameters
        ----------
        graph
            A path such as "obsp/connectivities" or "rna/obsp/distances", or a scipy matrix over these cells
            or over the whole source. A cell's neighbours are the non-zeros of its row.
        """
        return Batches(neighbors.neighbors(self, graph, k, prefix))

    @with_hints
    def normalize(
        self, key: str, target_sum: float | None = 1e4, *, totals: str | None = None, out: str | None = None
    ) -> Batches[BatchT]:
        """Scale each cell to `target_sum` over the features that it has here, as `scanpy.pp.normalize_total`.

        Like the other transforms, it writes to `out` if that is given, and then keeps `key` as it was.

        Parameters
        ----------
        target_sum
            None is the median total of the cells that are not empty, which takes a pass over them now.
        totals
            The batch key of each cell's total, to use in place of its sum: after a `select`, the total over
            all features. A total of zero leaves the cell as it is. A negative or missing total raises,
            unless the cell lacks the matrix.
        """
        return self._then(NormalizeStage(self, key, out, target_sum, totals))

    @with_hints
    def log1p(self, key: str, *, out: str | None = None) -> Batches[BatchT]:
        """Take `log(1 + x)`, as `scanpy.pp.log1p`. It warns if the values seem to be logged already."""
        return self._then(ElementwiseStage(schema_of(self), key, out, codes.LOG1P))

    @with_hints
    def binarize(self, key: str, *, out: str | None = None) -> Batches[BatchT]:
        """Set every non-zero value to 1, as `muon.atac.pp.binarize`."""
        return self._then(ElementwiseStage(schema_of(self), key, out, codes.BINARIZE))

    @with_hints
    def reads_to_fragments(self, key: str, *, out: str | None = None) -> Batches[BatchT]:
        """Turn ATAC read counts into fragment counts: `ceil(x / 2)`, as `scvi.data.reads_to_fragments`."""
        return self._then(ElementwiseStage(schema_of(self), key, out, codes.READS_TO_FRAGMENTS))

    @with_hints
    def scale(
        self, key: str, statistics: pd.DataFrame, *, max_value: float | None = None, out: str | None = None
    ) -> Batches[BatchT]:
        """Give each feature a mean of 0 and a variance of 1, as `scanpy.pp.scale`. The result is dense.

        A cell that lacks the matrix stays zero, and so does a feature that the cell's file did not measure.

        Parameters
        ----------
        statistics
            Each feature's `mean` and `var` at this stage, matched by name.
        max_value
            Results are clipped to this, on both sides.
        """
        return self._then(ScaleStage(schema_of(self), key, out, statistics, max_value))

    @with_hints
    def tfidf(
        self,
        key: str,
        statistics: pd.DataFrame,
        *,
        method: Literal["muon", "signac"] = "muon",
        out: str | None = None,
    ) -> Batches[BatchT]:
        """Weigh counts by TF-IDF, as `muon.atac.pp.tfidf` or Signac's `RunTFIDF` does by default.

        `statistics` has each feature's `mean` count, matched by name. Where that is 0, the result is too.
        """
        return self._then(TfidfStage(schema_of(self), key, out, statistics, method))

    @with_hints
    def clr(
        self, key: str, statistics: pd.DataFrame | None = None, *, out: str | None = None
    ) -> Batches[BatchT]:
        """Take the centred log ratio, as `muon.prot.pp.clr`: within each cell, over its measured features.

        With `statistics`, which has each feature's `mean` of the logged counts, take it for each feature.
        """
        return self._then(ClrStage(schema_of(self), key, out, statistics))

    def select(
        self, key: str, features: Any, *, missing: Literal["error", "zero"] = "error", out: str | None = None
    ) -> Batches[BatchT]:
        """Keep these features in this order: names, positions or a mask.

        `missing="zero"` fills names that the matrix lacks with zeros, and warns with their share.
        """
        return self._then(SelectStage(schema_of(self), key, out, features, missing))

    def downsample(
        self, key: str, share: float | None = None, *, depth: float | None = None, out: str | None = None
    ) -> Batches[BatchT]:
        """Thin raw counts at random: each read is kept with the probability `share`.

        With `depth`, a cell keeps that many reads on average, or all if it has fewer.
        """
        return self._then(DownsampleStage(schema_of(self), key, out, share, depth))

    def bin(self, key: str, bins: int = 51, *, out: str | None = None) -> Batches[BatchT]:
        """Replace each cell's non-zero values by their quantile bins, from 1 to `bins - 1`, as scGPT does.

        A value that equals several of the bins' edges gets one of those bins at random.
        """
        return self._then(BinStage(schema_of(self), key, out, bins))

    def tokenize(
        self,
        key: str,
        length: int,
        *,
        scale: Any = None,
        pad: int = -1,
        vocabulary: Mapping[str, int] | pd.Series | None = None,
        cls: int | None = None,
        eos: int | None = None,
        order: Literal["rank", "feature"] = "rank",
        values: bool = False,
        pad_value: float = 0,
        trim: bool | int = False,
    ) -> Batches[BatchT]:
        """Add `key_tokens`, each cell's non-zero features as a sequence, and `key_mask`, its attention mask.

        Parameters
        ----------
        length, pad
            Each cell gets `length` tokens. Where it has fewer, the token is `pad` and the mask False.
        scale
            A positive divisor for each feature's values, for ranking. A mapping or a Series goes by name.
        vocabulary
            Each feature's token, by name. Other features are dropped, with a warning, and features that
            share a token are summed. By default a token is the feature's number.
        cls, eos
            Tokens to put before and after the features, within `length`.
        order
            "rank" is by falling value, ties in column order. "feature" is column order, with a random sample
            of a cell that is too long.
        values, pad_value
            Add `key_values`: each token's value, and `pad_value` for special tokens and padding.
        trim
            Cut each batch to its longest cell. A number such as 64 rounds that length up to a multiple, so
            that `torch.compile` sees few shapes. On a GPU, the host must wait to learn the length.
        """
        return self._then(
            TokenizeStage(self, key, length, scale, pad, vocabulary, cls, eos, order, values, pad_value, trim)
        )

    def mask_tokens(
        self,
        key: str,
        share: float = 0.15,
        *,
        token: float,
        values: bool = False,
        keep: float = 0,
        randomize: float = 0,
    ) -> Batches[BatchT]:
        """Replace each of the features in `key_tokens` by `token`, with the probability `share`.

        It adds `key_labels`, with what was there, and -100 elsewhere. It comes after `tokenize(key, ...)`.

        Parameters
        ----------
        values
            Mask `key_values` and leave the tokens, as scGPT does.
        keep, randomize
            The shares of the chosen tokens that stay as they are, and that become a random feature's token.
            BERT has 0.1 for each.
        """
        return self._then(MaskTokensStage(self, key, share, token, values, keep, randomize))

    def map(self, fn: Callable[..., R], *, rng: bool = False) -> Batches[R]:  # type: ignore[override]
        """Replace each batch with `fn(batch)`, or with `fn(batch, generator)` if `rng` is set.

        That numpy generator, and the global CPU generators during the call, follow from the seed, the epoch
        and the batch.
        """
        return self._then(MapStage(fn, rng))

    def attach(self, key: str, objects: Any) -> Batches[BatchT]:
        """Add the list `[objects[i] for i in batch["index"]]`, in the training process and with no copy.

        `objects` has an entry for each row of the whole source, even if the pipe is over a subset.
        """
        return self._then(AttachStage(schema_of(self), key, objects, feed_of(self).n_rows))

    def densify(self, *keys: str, dtype: torch.dtype = torch.float32) -> Batches[BatchT]:
        """Turn these matrices, by default all, into dense tensors of `dtype` on the device where they are."""
        return Densify(self, *keys, dtype=dtype)

    def pin(self, handlers: Mapping[type, pinning.Handler] | None = None) -> Batches[BatchT]:
        """Pin what can be pinned, and pass the rest. See `PinMemory`."""
        return PinMemory(self, handlers)

    def to(self, device: torch.device | str | int) -> Batches[BatchT]:
        """Move each batch to `device`. A copy to a CUDA GPU overlaps with the training step before it."""
        if isinstance(device, torch.dtype):
            raise TypeError(f".to() takes a device. For another type, write .densify(dtype={device}).")
        return self._then(MoveStage(torch.device(device)))

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, device: torch.device | str | int | None = None
    ) -> Batches[BatchT]:
        """Read the cells once, keep only what this pipe needs of them, and return the pipe over that cache.

        It keeps the features that survive each `select`, and each cell's sums over the others, such as the
        total for `normalize`. It holds rows and not batches, so each epoch has a new order and new random
        draws. Batches and checkpoints are those that `Cells.cache` would give. `print` shows what is kept.

        A `map`, a random stage or a third-party stage needs all features that reach it, so select first.

        Parameters
        ----------
        path, device
            A folder or a device in which to keep the rows, as for `Cells.cache`. The default is memory.

        Examples
        --------
        >>> import cellpipes, cellpipes.simulate
        >>> batches = cellpipes.open(cellpipes.simulate.multiome(300)["rna"]).shuffle(seed=0).batch(64)
        >>> pipe = batches.normalize("X").log1p("X").select("X", range(100)).densify().cache()
        >>> next(iter(pipe))["X"].shape
        torch.Size([64, 100])
        """
        with cpu_by_default():
            cached = cache_pipe(self, path, device)
        return Batches(cached) if isinstance(cached, DescribedNode) else ChainedBatches(cached)

    def recipe(self) -> dict[str, Any]:
        """Return this pipe's stages and all that they have fitted, as a dict for `json.dump`.

        It has the features, statistics, median, components, vocabularies and label codes. It leaves out
        which cells are read and in what order, and `cache`, `pin` and `to`, which change no value.

        Raises
        ------
        TypeError
            If the pipe has a `map`, an `attach` or a third-party stage. Take the recipe before those.

        Examples
        --------
        >>> import cellpipes, cellpipes.simulate
        >>> pipe = cellpipes.open(cellpipes.simulate.multiome(300)).batch().normalize("rna", 100)
        >>> pipe.recipe()["stages"]
        [{'stage': 'normalize', 'key': 'rna', 'out': 'rna', 'target_sum': 100.0, 'totals': None}]
        """
        return recipe_of(self)

    def apply(
        self,
        recipe: Mapping[str, Any],
        *,
        missing: Literal["error", "zero"] = "error",
        unknown: Literal["error", "missing"] = "error",
    ) -> Batches[BatchT]:
        """Add the stages of a `recipe`, so that these cells are prepared as that pipe's were.

        Features are matched by name. Those that the recipe's cells did not have are dropped first, so they
        count towards no total. Columns get the recipe's label codes, which `recipe["labels"]` lists. A
        recipe is data, and applying it runs no code from it.

        Parameters
        ----------
        recipe
            What `recipe` returned, perhaps by way of a JSON file.
        missing
            Whether features that the recipe uses and these cells lack raise, or are filled with zeros.
        unknown
            Whether a label that the recipe lacks raises, or gets the code -1.

        Examples
        --------
        >>> import cellpipes, cellpipes.simulate
        >>> adata = cellpipes.simulate.multiome(300)["rna"]
        >>> recipe = cellpipes.open(adata).batch().log1p("X").select("X", range(50)).densify().recipe()
        >>> next(iter(cellpipes.open(adata[:10, ::-1]).batch().apply(recipe)))["X"].shape
        torch.Size([10, 50])
        """
        return apply_recipe(self, recipe, missing, unknown, Batches)

    def statistics(self, key: str, *, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return each feature's `mean`, `var`, `n_cells` (non-zero) and `total`, as the stages leave it.

        Each cell counts once, whatever the order and the batches, unless a third-party stage chooses among
        those. Cells that lack the matrix, and features that a file did not measure, are left out.

        Parameters
        ----------
        by
            One or more obs columns. The table is then indexed by group and feature.
        """
        return feature_statistics(self, key, by)

    def pca(self, key: str, n: int = 50, *, center: bool = True, seed: int = 0) -> Components:
        """Return the principal components of a matrix as the stages leave it, as `scanpy.pp.pca`.

        It counts the cells that `statistics` counts. A feature that a cell's file did not measure is taken
        at its mean. Up to 5,000 features take one pass, and the result is exact. More take many passes,
        until each residual is below 1e-4 of the last component's variance, or `RuntimeError` is raised.

        Parameters
        ----------
        key
            The matrix.
        n
            The number of components.
        center
            False takes a truncated SVD of the values as they are, which after `tfidf` is LSI.
        seed
            For the vectors from which the iteration starts.

        Examples
        --------
        >>> import anndata, cellpipes
        >>> pipe = cellpipes.open(anndata.AnnData(np.array([[0.0, 0], [3, 4], [6, 8]]))).batch()
        >>> pipe.pca("X", 1)
        Components(1 of 2 features, with 100.0% of the variance)
        """
        return pca(self, key, n, center, seed)

    def project(self, key: str, components: Components, *, out: str | None = None) -> Batches[BatchT]:
        """Replace a matrix by each cell's scores, which are dense.

        A cell that lacks the matrix gets zeros. A feature that its file did not measure is taken at its mean.

        Parameters
        ----------
        key
            The matrix, prepared as it was for `pca`.
        components
            What `pca` returned. Its features are matched by name, and the matrix's others are passed over.
        out
            Write the scores to this key, and keep `key` as it was.

        Examples
        --------
        >>> import anndata, cellpipes
        >>> pipe = cellpipes.open(anndata.AnnData(np.array([[0.0, 0], [3, 4], [9, 12]]))).batch()
        >>> next(iter(pipe.project("X", pipe.pca("X", 1))))["X"].round(decimals=2).tolist()
        [[-6.67], [-1.67], [8.33]]
        """
        return Batches(project(self, key, components, out))

    def to_anndata(
        self, *, X: str | None = None, layers: Names = (), obsm: Names = (), obs: Names = ()
    ) -> AnnData:
        """Run the pipe once over each cell, and return the results with the cells' obs, in its order.

        A shuffle, a sample, a sampler and `drop_last` are set aside. Batches keep their size and groups.
        With no key named, it takes the pipe's matrices.

        A `.map` may reorder cells, if it reorders `batch["index"]` with them. It may not drop or repeat any.

        Parameters
        ----------
        X
            The batch key of a matrix. It stays sparse if it is, and keeps its features' names if they are
            known.
        layers, obsm, obs
            A batch key, a list of keys, or a dict from the new name to the key. In `obs`, a key that holds
            the codes of a column becomes its labels.

        Examples
        --------
        >>> import cellpipes, cellpipes.simulate
        >>> pipe = cellpipes.open(cellpipes.simulate.multiome(300)["rna"]).shuffle().batch(64).densify()
        >>> adata = pipe.map(lambda batch: {"z": batch["X"][:, :8]}).to_anndata(obsm={"X_model": "z"})
        >>> adata.obsm["X_model"].shape
        (300, 8)
        """
        from cellpipes._write import request, results  # They import anndata, which is slow.

        return results.to_anndata(request.Request(self, "to_anndata", X, layers, obsm, obs))

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        X: str | None = None,
        layers: Names = (),
        obsm: Names = (),
        obs: Names = (),
        overwrite: bool = False,
    ) -> None:
        """Do as `to_anndata`, but stream the results to a file, which appears whole or not at all.

        Parameters
        ----------
        path
            A local `.h5ad`, `.h5mu` or `.zarr`. With no key named, several modalities make a MuData.
        X, layers, obsm, obs
            As in `to_anndata`.
        overwrite
            Replace a file or zarr store of that name. One that the pipe reads is never replaced.

        Examples
        --------
        >>> import tempfile, cellpipes, cellpipes.simulate
        >>> pipe = cellpipes.open(cellpipes.simulate.multiome(300)).batch().normalize("rna").log1p("rna")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pipe.write(f"{folder}/logged.h5mu")
        ...     list(cellpipes.open(f"{folder}/logged.h5mu").var)
        ['rna', 'atac']
        """
        from cellpipes._write import request, results

        results.write(request.Request(self, "write", X, layers, obsm, obs), path, overwrite=overwrite)

    @with_hints
    def loader(
        self,
        workers: int = 0,
        *,
        steps: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: ProcessGroup | None = None,
        mesh: DeviceMesh | None = None,
        mesh_dims: str | Sequence[str] | None = None,
        start_method: str | None = None,
        timeout: float | None = None,
        threads: int | None = None,
    ) -> Loader[BatchT]:
        """Return a `Loader`, which runs this pipe on threads or workers, and divides it among ranks.

        Parameters
        ----------
        workers
            Processes that read and map. With 0, our stages run on threads, which is the fastest unless a
            `map` or a dataset is heavy Python.
        steps
            Each iteration gives exactly this many batches on each rank, running on from epoch to epoch of the
            data. The loader's `epoch` and `set_epoch` then count such iterations.
        rank, world_size
            By default those of `torch.distributed` when iteration starts. Giving them turns collectives off.
        group
            The data-parallel process group, where ranks in other groups are to get the same batches.
        mesh, mesh_dims
            Or a device mesh, and the names of its data-parallel dimensions if it has several.
        start_method
            `"fork"`, `"spawn"` or `"forkserver"`; by default that of `multiprocessing`.
        timeout
            Seconds that a worker may spend on one job before it is stopped and `TimeoutError` is raised.
        threads
            Threads in the training process; by default this rank's share of the CPUs, up to 16.

        Examples
        --------
        >>> import cellpipes
        >>> with cellpipes.indexed(np.arange(4)).batch(2).loader(rank=1, world_size=2) as loader:
        ...     len(loader)
        1
        """
        return Loader(
            self,
            workers=workers,
            steps=steps,
            rank=rank,
            world_size=world_size,
            group=group,
            mesh=mesh,
            mesh_dims=mesh_dims,
            start_method=start_method,
            timeout=timeout,
            threads=threads,
        )

    def as_dataset(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: ProcessGroup | None = None,
        mesh: DeviceMesh | None = None,
        mesh_dims: str | Sequence[str] | None = None,
    ) -> PipeDataset:
        """Return an `IterableDataset` of these batches, for torchdata's `StatefulDataLoader` and its like.

        It shards among ranks and workers, and has `set_epoch`, `state_dict` and `load_state_dict`. Those
        loaders cannot reach such methods on a datapipe. The options are those of `Loader`.

        Examples
        --------
        >>> import cellpipes
        >>> dataset = cellpipes.indexed(np.arange(4)).batch(2).as_dataset()
        >>> [batch.tolist() for batch in torch.utils.data.DataLoader(dataset, batch_size=None)]
        [[0, 1], [2, 3]]
        """
        return PipeDataset(self, Sharding.of(rank, world_size, group, mesh, mesh_dims))

    def _then(self, stage: Stage, kind: type[Batches] | None = None) -> Batches:
        if isinstance(stage, RandomStage):
            stage.ordinal = len(stages_of(self, type(stage)))
        if isinstance(stage, OneMatrixStage) and stage.takes_log:
            warn_if_logged(self, stage)
        pipe = object.__new__(kind or Batches)
        StageNode.__init__(pipe, self, stage)
        return pipe

    def _chain(self, name: str) -> Callable[..., Any]:
        """Return the method that torch or torchdata has registered, with its datapipes made `Batches`."""
        function = super().__getattr__(name)

        @functools.wraps(function, assigned=("__doc__",))
        def chained(*arguments: Any, **options: Any) -> Any:
            made = function(*arguments, **options)
            if name == "prefetch" and made.buffer_size > _MOST_PREFETCHED:
                raise ValueError(
                    f".prefetch() holds its items in memory, so it takes at most {_MOST_PREFETCHED:,}, not "
                    f"{made.buffer_size:,}. cellpipes' own stages read ahead without it."
                )
            return _as_batches(made)

        return chained

    if TYPE_CHECKING:
        # torch's `__getattr__` would let every misspelt stage pass.
        __getattr__: None  # type: ignore[assignment, misc]

        def __iter__(self) -> Iterator[BatchT]: ...
        def concat(self, *others: IterDataPipe[Any]) -> Self: ...
        def cycle(self, count: int | None = None) -> Self: ...
        def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> Self: ...
        def header(self, limit: int | None = 10) -> Self: ...
        def mux(self, *others: IterDataPipe[Any]) -> Self: ...
        def prefetch(self, buffer_size: int = 10) -> Self: ...
        def repeat(self, times: int) -> Self: ...

    else:

        def __getattr__(self, name: str) -> Any:
            if name in vars(Batches):
                return object.__getattribute__(self, name)  # Raises the property's own error again.
            # After a third-party source or stage, `.shuffle()` and `.batch()` are torch's, and make sense.
            if name in MISUSE_HINTS and (name == "pin_memory" or isinstance(flatten(self)[0], SourceNode)):

                def refuse(*arguments: Any, **options: Any) -> NoReturn:
                    raise TypeError(f".{name}() {MISUSE_HINTS[name].format(name=name)}")

                return refuse
            if name in ("header", "cycle", "repeat", "prefetch") and not HAS_DATALOADER2:
                raise AttributeError(f".{name}() is one of torchdata's datapipes, which ended with its 0.9.")
            return self._chain(name)


class ChainedBatches(Batches):
    """What a third-party stage returns. It has our stages, and all that the stage's own datapipe has."""

    def _iterate(self) -> Iterator[Any]:
        return iter(self._upstream) if self._stage.value is None else super()._iterate()

    def __bool__(self) -> bool:
        return bool(self._upstream) if self._stage.value is None else True

    def map(
        self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None, *, rng: bool = False
    ) -> Batches:
        """Do as `Batches.map`. With columns, do as torch's `map`."""
        if input_col is None and output_col is None and callable(fn):
            return self._then(MapStage(fn, rng), ChainedBatches)
        if rng:
            raise TypeError(".map(fn, rng=True) takes a function of the whole batch, and no columns.")
        return cast(Batches, self._chain("map")(fn, input_col, output_col))

    def set_seed(self, seed: int) -> ChainedBatches:
        """Seed the third-party stage, if it is random."""
        super().set_seed(seed)
        if self._stage.value is None and datapipes.is_random(self._upstream):
            self._upstream.set_seed(seed)
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in IterDataPipe.functions:
                return self._chain(name)
            if name.startswith("_") or not hasattr(self._upstream, name):
                return super().__getattr__(name)
            if name == "apply_sharding":  # With a bound method, torch would shard the filter twice.
                return functools.partial(self._upstream.apply_sharding)
            return getattr(self._upstream, name)


def _as_batches(made: object) -> object:
    if isinstance(made, list):  # From `fork`, `demux` and their like.
        return [_as_batches(each) for each in made]
    is_plain = isinstance(made, IterDataPipe) and not isinstance(made, Batches | DFIterDataPipe)
    if not is_plain:
        return made
    require_like_sources(pipe := cast("IterDataPipe[Any]", made))
    return ChainedBatches(pipe)


class Densify(Batches):
    """Turn `CSR`, scipy and torch sparse values of any datapipe into dense tensors.

    With no `keys` it finds them inside any container. Named values that are dense already are cast.
    """

    def __init__(self, pipe: IterDataPipe[Any], *keys: str, dtype: torch.dtype = torch.float32) -> None:
        StageNode.__init__(self, pipe, DensifyStage.of(schema_of(pipe), keys, dtype))


class PinMemory(Batches):
    """Pin the batches of any datapipe, keeping their types.

    A value's classes are tried from the most specific on. For each, the first of these wins: a handler given
    here, a registered or built-in handler, and a `pin_memory()` method that the class defines. All else
    passes through. With no accelerator, handlers still run, but nothing is pinned.

    Parameters
    ----------
    handlers
        Type to `handler(value, pin) -> value`, where `pin` pins a nested value.
    """

    def __init__(
        self, pipe: IterDataPipe[Any], handlers: Mapping[type, pinning.Handler] | None = None
    ) -> None:
        StageNode.__init__(self, pipe, PinStage(dict(handlers or {}), schema_of(pipe).is_complete))

    @staticmethod
    def register(kind: type) -> Callable[[H], H]:
        """Return a decorator that makes a function the handler of `kind` in all pipes."""
        if not isinstance(kind, type):
            raise TypeError(f"Write @PinMemory.register(MyType); {kind!r} is not a type.")

        def add(handler: H) -> H:
            pinning.REGISTERED[kind] = handler
            return handler

        return add
