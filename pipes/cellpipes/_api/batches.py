"""`Batches`: a datapipe with our stages as methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from cellpipes._api.loader import Loader
from cellpipes._catalog.open import Names
from cellpipes._describe import describe_batches
from cellpipes._engine.ranks import Sharding
from cellpipes._hints import with_hints
from cellpipes._imports import pd
from cellpipes._narrow.cache import cache_pipe
from cellpipes._partners import neighbors, pair
from cellpipes._recipes.apply import apply_recipe
from cellpipes._recipes.labels import labels_of
from cellpipes._recipes.save import recipe_of
from cellpipes._rowpass import instructions as codes
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._stages.device import MoveStage, PinStage
from cellpipes._stages.downsample import DownsampleStage
from cellpipes._stages.schema import DescribedStage, RandomStage
from cellpipes._stages.transforms import DensifyStage, ElementwiseStage, OneMatrixStage, SelectStage
from cellpipes._stages.user import AttachStage, MapStage
from cellpipes._statistics.components import Components, project
from cellpipes._statistics.features import feature_statistics
from cellpipes._statistics.logged import warn_if_logged
from cellpipes._statistics.pca import pca
from cellpipes._statistics.stages import ClrStage, NormalizeStage, ScaleStage, TfidfStage
from cellpipes._tokens.bin import BinStage
from cellpipes._tokens.tokenize import MaskTokensStage, TokenizeStage
from cellpipes._torch.chaining import ChainingNode, ForwardingNode
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.dataset import PipeDataset
from cellpipes._torch.feature_order import with_order_checked
from cellpipes._torch.nodes import (
    DescribedNode,
    StageNode,
    feed_of,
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

R = TypeVar("R")


class Batches(ChainingNode, Generic[BatchT]):
    """An `IterDataPipe` of batches. Each stage returns a new pipe, and leaves this one as it is.

    Iterate it directly, or through a `loader`. The stages of torch and torchdata, such as `filter` and
    `header`, give `Batches` too, and mix with these.

    The stages from `normalize` to `tokenize` work on sparse and dense matrices, both before and after `to`.
    Among them, only `scale` makes a sparse matrix dense.

    Parameters
    ----------
    pipe
        Any `IterDataPipe`, to which this adds our stages. `Cells.batch` makes one for you.

    Examples
    --------
    >>> import anndata, numpy as np, cellpipes
    >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1, 3]])))
    >>> pipe = cells.batch()
    >>> scaled = pipe.normalize("X", 100)
    >>> next(iter(pipe))["X"].tolist(), next(iter(scaled))["X"].tolist()
    ([[1.0, 3.0]], [[25.0, 75.0]])
    """

    def __init__(self, pipe: IterDataPipe[Any]) -> None:
        schema_of(pipe)
        super().__init__(pipe)

    def __repr__(self) -> str:
        return describe_batches(self)

    __str__ = __repr__

    @property
    def var(self) -> Mapping[str, pd.DataFrame]:
        """Each matrix's features at this stage, indexed by name.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> adata = anndata.AnnData(np.float32([[1, 2, 3]]), var={"var_names": ["CD3E", "CD4", "CD19"]})
        >>> cellpipes.open(adata).batch().select("X", [2, 0]).var["X"].index.tolist()
        ['CD19', 'CD3E']
        """
        return schema_of(self).var

    @property
    def measured(self) -> Mapping[str, NDArray[np.bool_]]:
        """As `Cells.measured`, for the features at this stage. It is False where zeros stand in.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> first = anndata.AnnData(np.float32([[1, 2]]), var={"var_names": ["CD3E", "CD4"]})
        >>> second = anndata.AnnData(np.float32([[3]]), var={"var_names": ["CD3E"]})
        >>> cellpipes.open([first, second], join="outer").batch().select("X", ["CD4"]).measured["X"].tolist()
        [[True], [False]]
        """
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
        partners
            The cells to draw from, such as the controls of a screen.
        on
            One or more obs columns, in which a cell and its partner must agree.
        fallback
            Other columns, by which the cells are matched that have no partner by `on`.
        fixed
            Keep each cell's partner in all epochs, and use all of a group's partners before any twice.
        prefix
            The start of the partner's keys in the batch.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3], [4]])))
        >>> cells = cells.assign(line=["a", "b", "b", "a"], dose=[0, 0, 1, 1])
        >>> (batch,) = cells.subset("dose > 0").batch().pair(cells.subset("dose == 0"), on="line")
        >>> batch["X"].tolist(), batch["control_X"].tolist()
        ([[3.0], [4.0]], [[2.0], [1.0]])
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
        k
            The number of neighbours to draw for each cell.
        prefix
            The start of the neighbours' keys in the batch.

        Examples
        --------
        >>> import anndata, numpy as np, scipy.sparse, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3]])))
        >>> graph = scipy.sparse.csr_array(np.float32([[0, 1, 0], [1, 0, 0], [0, 0, 0]]))
        >>> (batch,) = cells.batch().neighbors(graph, 1)
        >>> batch["neighbor_X"].flatten().tolist(), batch["neighbor_mask"].flatten().tolist()
        ([2.0, 1.0, 0.0], [True, True, False])
        """
        return Batches(neighbors.neighbors(self, graph, k, prefix))

    @with_hints
    def normalize(
        self, key: str, target_sum: float | None = 1e4, *, totals: str | None = None, out: str | None = None
    ) -> Batches[BatchT]:
        """Scale each cell's values so that they add up to `target_sum`, as `scanpy.pp.normalize_total`.

        The sum is over the features that the matrix has at this stage, so normalize before you `select`. An
        empty cell stays zero.

        Parameters
        ----------
        key
            The batch key of the matrix.
        target_sum
            None is the median total of the cells that are not empty, which takes a pass over them now.
        totals
            The batch key of each cell's total, to use in place of its sum, such as a library size from obs. A
            total of zero leaves the cell as it is. A negative, infinite or missing total raises now, unless
            the cell lacks the matrix. After a `map` or a third-party stage, the error comes with the batch
            that holds the cell, unless the cell is empty.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1, 1, 2]])))
        >>> next(iter(cells.batch().normalize("X", 100).select("X", [0, 1])))["X"].tolist()
        [[25.0, 25.0]]
        >>> next(iter(cells.batch().select("X", [0, 1]).normalize("X", 100)))["X"].tolist()
        [[50.0, 50.0]]
        """
        return self._then(NormalizeStage(self, key, out, target_sum, totals))

    @with_hints
    def log1p(self, key: str, *, out: str | None = None) -> Batches[BatchT]:
        """Take `log(1 + x)`, as `scanpy.pp.log1p`. It warns if the values seem to be logged already.

        Parameters
        ----------
        key
            The batch key of the matrix.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[0, 1, 9]])))
        >>> (batch,) = cells.batch().log1p("X", out="logged")
        >>> batch["X"], batch["logged"]
        (tensor([[0., 1., 9.]]), tensor([[0.0000, 0.6931, 2.3026]]))
        """
        return self._then(ElementwiseStage(schema_of(self), key, out, codes.LOG1P))

    @with_hints
    def binarize(self, key: str, *, out: str | None = None) -> Batches[BatchT]:
        """Set every non-zero value to 1, as `muon.atac.pp.binarize`.

        Parameters
        ----------
        key
            The batch key of the matrix.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[0, 1, 9]])))
        >>> next(iter(cells.batch().binarize("X")))["X"].tolist()
        [[0.0, 1.0, 1.0]]
        """
        return self._then(ElementwiseStage(schema_of(self), key, out, codes.BINARIZE))

    @with_hints
    def reads_to_fragments(self, key: str, *, out: str | None = None) -> Batches[BatchT]:
        """Turn ATAC read counts into fragment counts: `ceil(x / 2)`, as `scvi.data.reads_to_fragments`.

        A matrix of integers becomes float32.

        Parameters
        ----------
        key
            The batch key of the matrix.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[0, 1, 2, 3, 4]])))
        >>> next(iter(cells.batch().reads_to_fragments("X")))["X"].tolist()
        [[0.0, 1.0, 1.0, 2.0, 2.0]]
        """
        return self._then(ElementwiseStage(schema_of(self), key, out, codes.READS_TO_FRAGMENTS))

    @with_hints
    def scale(
        self, key: str, statistics: pd.DataFrame, *, max_value: float | None = None, out: str | None = None
    ) -> Batches[BatchT]:
        """Give each feature a mean of 0 and a variance of 1, as `scanpy.pp.scale`.

        The result is dense, so `select` the features that you need.

        What was not measured stays zero. That covers a cell that lacks the matrix, a feature that the cell's
        file did not measure, and a feature that `missing="zero"` filled in. With such data, a `map` before
        this stage must keep the keys `index` and `<key>_present`.

        Parameters
        ----------
        key
            The batch key of the matrix.
        statistics
            A DataFrame of each feature's `mean` and `var` at this stage, as the method `statistics` gives it.
            Its rows are matched by name. Extra rows are ignored, and a missing feature raises.
        max_value
            Results are clipped to this, on both sides.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> pipe = cellpipes.open(anndata.AnnData(np.float32([[0], [2], [4]]))).batch()
        >>> next(iter(pipe.scale("X", pipe.statistics("X"))))["X"].tolist()
        [[-1.0], [0.0], [1.0]]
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
        """Weigh counts by TF-IDF.

        Parameters
        ----------
        key
            The batch key of the matrix.
        statistics
            A DataFrame of each feature's `mean` count, matched by name as in `scale`. A feature whose mean is
            0 becomes zero.
        method
            Whose defaults to follow: those of `muon.atac.pp.tfidf`, or of Signac's `RunTFIDF`.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> counts = cellpipes.open(anndata.AnnData(np.float32([[1, 1], [1, 0]]))).batch()
        >>> next(iter(counts.tfidf("X", counts.statistics("X"))))["X"]
        tensor([[5.9038, 9.3573],
                [6.3842, 0.0000]])
        """
        return self._then(TfidfStage(schema_of(self), key, out, statistics, method))

    @with_hints
    def clr(
        self, key: str, statistics: pd.DataFrame | None = None, *, out: str | None = None
    ) -> Batches[BatchT]:
        """Take the centred log ratio, as `muon.prot.pp.clr`. By default it is taken within each cell.

        A feature that was not measured is left out of the cell's mean. With such data, a `map` before this
        stage must keep the keys `index` and `<key>_present`.

        Parameters
        ----------
        key
            The batch key of the matrix.
        statistics
            To take it for each feature instead: a DataFrame of each feature's `mean` of the logged counts, as
            from `pipe.log1p(key).statistics(key)`. It is matched by name as in `scale`.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[0, 3]])))
        >>> next(iter(cells.batch().clr("X")))["X"]
        tensor([[0.0000, 0.9163]])
        """
        return self._then(ClrStage(schema_of(self), key, out, statistics))

    def select(
        self, key: str, features: Any, *, missing: Literal["error", "zero"] = "error", out: str | None = None
    ) -> Batches[BatchT]:
        """Keep these features, in this order. Earlier stages still see all features.

        Parameters
        ----------
        key
            The batch key of the matrix.
        features
            Names, positions or a bool mask, with no repeats.
        missing
            With `"zero"`, names that the matrix lacks are filled with zeros, and a warning gives their share.
            If no name matches, that still raises.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> adata = anndata.AnnData(np.float32([[1, 2, 3]]), var={"var_names": ["CD3E", "CD4", "CD19"]})
        >>> next(iter(cellpipes.open(adata).batch().select("X", ["CD19", "CD3E"])))["X"].tolist()
        [[3.0, 1.0]]
        """
        return self._then(SelectStage(schema_of(self), key, out, features, missing))

    def downsample(
        self, key: str, share: float | None = None, *, depth: float | None = None, out: str | None = None
    ) -> Batches[BatchT]:
        """Thin raw counts at random. It computes on the CPU, so put it before `to`.

        Parameters
        ----------
        key
            The batch key of the matrix.
        share
            The probability with which each read is kept.
        depth
            In place of `share`: the number of reads that a cell keeps on average. A cell with fewer keeps
            all.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[3000, 1000], [2, 1]])))
        >>> (batch,) = cells.batch().downsample("X", depth=100)
        >>> 50 < int(batch["X"][0].sum()) < 150, batch["X"][1].tolist()
        (True, [2.0, 1.0])
        """
        return self._then(DownsampleStage(schema_of(self), key, out, share, depth))

    def bin(self, key: str, bins: int = 51, *, out: str | None = None) -> Batches[BatchT]:
        """Replace each cell's non-zero values by their quantile bins, from 1 to `bins - 1`, as scGPT does.

        A value that equals several of the bins' edges gets one of those bins at random.

        Parameters
        ----------
        key
            The batch key of the matrix.
        bins
            The number of bins, counting the bin 0, which holds the zeros.
        out
            A new key for the result. The matrix at `key` then stays as it is.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[0, 1, 5, 20, 90]])))
        >>> next(iter(cells.batch().bin("X", 4)))["X"].tolist()
        [[0.0, 1.0, 1.0, 2.0, 3.0]]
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

        The tokens are int64. By default they are the features' numbers, from the highest value to the lowest.

        Parameters
        ----------
        key
            The batch key of the matrix.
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

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[2, 0, 7, 2]])))
        >>> (batch,) = cells.batch().tokenize("X", 4)
        >>> batch["X_tokens"].tolist(), batch["X_mask"].tolist()
        ([[2, 0, 3, -1]], [[True, True, True, False]])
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
        key
            The key that `tokenize` was given.
        share
            The probability with which each feature's token is chosen. Special tokens and padding never are.
        token
            What takes a chosen token's place, or with `values` its value's.
        values
            Mask `key_values` and leave the tokens, as scGPT does.
        keep, randomize
            The shares of the chosen tokens that stay as they are, and that become a random feature's token.
            BERT has 0.1 for each.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[2, 0, 7]])))
        >>> (batch,) = cells.batch().tokenize("X", 3).mask_tokens("X", 1.0, token=99)
        >>> batch["X_tokens"].tolist(), batch["X_labels"].tolist()
        ([[99, 99, -1]], [[2, 0, -100]])
        """
        return self._then(MaskTokensStage(self, key, share, token, values, keep, randomize))

    def map(self, fn: Callable[..., R], *, rng: bool = False) -> Batches[R]:  # type: ignore[override]
        """Replace each batch with what a function returns for it.

        Parameters
        ----------
        fn
            It is called as `fn(batch)`. If a later stage or call goes by feature name, `fn` must keep the
            order of the features. Columns that it is seen to have moved raise `ValueError`.
        rng
            Call `fn(batch, generator)` instead. That numpy generator, and the global CPU generators during
            the call, follow from the seed, the epoch and the batch. An unshuffled pipe has the seed 0.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1, 2], [3, 4]])))
        >>> (batch,) = cells.batch().map(lambda batch: {**batch, "depth": batch["X"].sum(1)})
        >>> batch["depth"].tolist()
        [3.0, 7.0]
        """
        return self._then(MapStage(fn, rng))

    def attach(self, key: str, objects: Any) -> Batches[BatchT]:
        """Add the list `[objects[i] for i in batch["index"]]`, in the training process and with no copy.

        Parameters
        ----------
        key
            The batch key of the list.
        objects
            It has an entry for each row of the whole source, even if the pipe is over a subset.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[1], [2], [3]])))
        >>> (batch,) = cells.subset([2, 0]).batch().attach("image", ["a.png", "b.png", "c.png"])
        >>> batch["image"]
        ['c.png', 'a.png']
        """
        return self._then(AttachStage(schema_of(self), key, objects, feed_of(self).n_rows))

    def densify(self, *keys: str, dtype: torch.dtype = torch.float32) -> Batches[BatchT]:
        """Turn matrices into dense tensors, on the device where they are.

        Parameters
        ----------
        *keys
            The batch keys of the matrices. By default all matrices are taken.
        dtype
            Values are rounded to this type, and an integer type drops fractions. A value that it cannot hold
            raises `OverflowError`.

        Examples
        --------
        >>> import anndata, numpy as np, scipy.sparse, cellpipes
        >>> adata = anndata.AnnData(scipy.sparse.csr_matrix(np.float32([[0, 2]])))
        >>> next(iter(cellpipes.open(adata).batch().densify()))["X"]
        tensor([[0., 2.]])
        """
        return Densify(self, *keys, dtype=dtype)

    def pin(self, handlers: Mapping[type, pinning.Handler] | None = None) -> Batches[BatchT]:
        """Put each batch in pinned memory, from which a GPU copies faster.

        What cannot be pinned passes through. With no accelerator, nothing is pinned.

        Parameters
        ----------
        handlers
            Functions that pin types of your own, as `PinMemory` takes them.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> cells = cellpipes.open(anndata.AnnData(np.float32([[0, 2]])))
        >>> next(iter(cells.batch().densify().pin()))["X"]
        tensor([[0., 2.]])
        """
        return PinMemory(self, handlers)

    def to(self, device: torch.device | str | int) -> Batches[BatchT]:
        """Move each batch to a device. A copy to a CUDA GPU overlaps with the training step before it.

        Parameters
        ----------
        device
            A torch device, its name, or the number of a GPU.

        Examples
        --------
        >>> import torch, cellpipes.simulate
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(100))
        >>> next(iter(cells.batch().to(device).densify()))["rna"].device.type == device
        True
        """
        return self._then(MoveStage.of(device))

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
        count towards no total. Columns get the recipe's label codes, which the new pipe's `labels` decodes.
        A recipe is data, and applying it runs no code from it.

        Parameters
        ----------
        recipe
            What `recipe` returned, perhaps by way of a JSON file.
        missing
            Whether features that the recipe uses raise or are zeros, if cells lack or did not measure them.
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

    def labels(self, key: str, codes: Any) -> Any:
        """Do as `Cells.labels`, with this pipe's codes. After `apply`, those are the recipe's.

        Parameters
        ----------
        key
            A coded column of the batches or of the recipe.
        codes
            Its codes, or a model's predictions of them. The code -1 gives a missing value.

        Examples
        --------
        >>> import cellpipes, cellpipes.simulate
        >>> cells = cellpipes.open(cellpipes.simulate.multiome(300)).subset([0, 1])
        >>> recipe = cells.assign(kind=["T", "B"]).batch().recipe()
        >>> cells.batch().apply(recipe).labels("kind", [1, 1, 0]).tolist()
        ['T', 'T', 'B']
        """
        return labels_of(self, key, codes)

    def statistics(self, key: str, *, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return each feature's `mean`, `var`, `n_cells` (non-zero) and `total`, as the stages leave it.

        Each cell counts once, whatever the order and the batches, unless a third-party stage chooses among
        those. Cells that lack the matrix, and features that a file did not measure, are left out.

        Parameters
        ----------
        key
            The batch key of the matrix.
        by
            One or more obs columns. The table is then indexed by group and feature.

        Examples
        --------
        >>> import anndata, numpy as np, cellpipes
        >>> pipe = cellpipes.open(anndata.AnnData(np.float32([[0], [2], [4]]))).batch()
        >>> pipe.statistics("X").to_dict("list")
        {'mean': [2.0], 'var': [4.0], 'n_cells': [2], 'total': [6.0]}
        """
        return feature_statistics(with_order_checked(self, key, "statistics"), key, by)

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
        >>> import anndata, numpy as np, cellpipes
        >>> pipe = cellpipes.open(anndata.AnnData(np.float32([[0, 0], [3, 4], [6, 8]]))).batch()
        >>> pipe.pca("X", 1)
        Components(1 of 2 features, with 100.0% of the variance)
        """
        return pca(with_order_checked(self, key, "pca"), key, n, center, seed)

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
        >>> import anndata, numpy as np, cellpipes
        >>> pipe = cellpipes.open(anndata.AnnData(np.float32([[0, 0], [3, 4], [9, 12]]))).batch()
        >>> next(iter(pipe.project("X", pipe.pca("X", 1))))["X"].flatten()
        tensor([-6.6667, -1.6667,  8.3333])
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
        >>> import numpy as np, cellpipes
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
        loaders cannot reach such methods on a datapipe. It also serves inside a dataset of your own.

        Parameters
        ----------
        rank, world_size, group, mesh, mesh_dims
            As in `loader`.

        Examples
        --------
        >>> import numpy as np, torch, cellpipes
        >>> dataset = cellpipes.indexed(np.arange(4)).batch(2).as_dataset()
        >>> [batch.tolist() for batch in torch.utils.data.DataLoader(dataset, batch_size=None)]
        [[0, 1], [2, 3]]
        """
        return PipeDataset(self, Sharding.of(rank, world_size, group, mesh, mesh_dims))

    def _then(self, stage: DescribedStage, kind: type[Batches] | None = None) -> Batches:
        if isinstance(stage, RandomStage):
            stage.ordinal = len(stages_of(self, type(stage)))
        if isinstance(stage, OneMatrixStage) and stage.takes_log:
            warn_if_logged(self, stage)
        pipe = object.__new__(kind or Batches)
        StageNode.__init__(pipe, with_order_checked(self, stage.named_key, stage.name), stage)
        return pipe

    def _wrap(self, pipe: IterDataPipe[Any]) -> Batches:
        return ChainedBatches(pipe)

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


class ChainedBatches(ForwardingNode, Batches):
    """What a third-party stage returns. It has our stages, and all that the stage's own datapipe has."""

    def map(
        self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None, *, rng: bool = False
    ) -> Batches:
        """Do as `Batches.map`. With columns, do as torch's `map`."""
        if input_col is None and output_col is None and callable(fn):
            return self._then(MapStage(fn, rng), ChainedBatches)
        if rng:
            raise TypeError(".map(fn, rng=True) takes a function of the whole batch, and no columns.")
        return cast(Batches, self._chain("map")(fn, input_col, output_col))


class Densify(Batches):
    """Turn `CSR`, scipy and torch sparse values of any datapipe into dense tensors, as `Batches.densify`.

    Parameters
    ----------
    pipe
        Any `IterDataPipe`.
    *keys
        The values to convert. Those that are dense already are cast. With no keys, sparse values are found
        inside any container.
    dtype
        As in `Batches.densify`.

    Examples
    --------
    >>> import numpy as np, scipy.sparse, cellpipes
    >>> from torch.utils.data.datapipes.iter import IterableWrapper
    >>> source = IterableWrapper([(scipy.sparse.csr_array(np.float32([[0, 2]])), "T cell")])
    >>> list(cellpipes.Densify(source))
    [(tensor([[0., 2.]]), 'T cell')]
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
    pipe
        Any `IterDataPipe`.
    handlers
        Type to `handler(value, pin) -> value`, where `pin` pins a nested value.

    Examples
    --------
    >>> import torch, cellpipes
    >>> from types import SimpleNamespace
    >>> from torch.utils.data.datapipes.iter import IterableWrapper
    >>> handlers = {SimpleNamespace: lambda value, pin: SimpleNamespace(x=pin(value.x))}
    >>> list(cellpipes.PinMemory(IterableWrapper([SimpleNamespace(x=torch.ones(2))]), handlers))
    [namespace(x=tensor([1., 1.]))]
    """

    def __init__(
        self, pipe: IterDataPipe[Any], handlers: Mapping[type, pinning.Handler] | None = None
    ) -> None:
        StageNode.__init__(self, pipe, PinStage(dict(handlers or {}), schema_of(pipe).is_complete))

    @staticmethod
    def register(kind: type) -> Callable[[pinning.H], pinning.H]:
        """Return a decorator that makes a function the handler of `kind` in all pipes.

        Parameters
        ----------
        kind
            The type. Its subclasses get the handler too.

        Examples
        --------
        >>> import torch, cellpipes
        >>> class Graph:
        ...     def __init__(self, edges):
        ...         self.edges = edges
        >>> @cellpipes.PinMemory.register(Graph)
        ... def pin_graph(graph, pin):
        ...     return Graph(pin(graph.edges))
        >>> (graph,) = cellpipes.indexed(torch.arange(2)).batch().map(Graph).pin()
        >>> graph.edges
        tensor([0, 1])
        """
        return pinning.register(kind)
