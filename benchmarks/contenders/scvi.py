"""The loader of scvi-tools, on an AnnData in memory or backed."""

import anndata
import numpy as np
from scvi.data import AnnDataManager, fields
from scvi.dataloaders import AnnDataLoader

from benchmarks.contenders.tensors import densify_in_loop, worker_options
from benchmarks.datasets import Datasets
from benchmarks.work import Feed, Work


def build(work: Work, data: Datasets, *, workers: int = 0, densify: str = "batch") -> Feed:
    """With ``densify="loop"``, workers send sparse batches and the training process densifies them."""
    if work.in_memory:
        adata = data.in_memory(work.dataset)
    else:
        adata = anndata.read_h5ad(data.path(work.dataset), backed="r")
    manager = AnnDataManager(
        [
            fields.LayerField("X", None, is_count_data=False),
            fields.CategoricalObsField("cell_type", "cell_type"),
            fields.NumericalObsField("row", "row"),
        ]
    )
    manager.register_fields(adata)
    in_loop = work.output == "dense" and densify == "loop"
    options = worker_options(workers)
    loader = AnnDataLoader(
        manager,
        batch_size=work.batch_size,
        shuffle=True,
        data_and_attributes={"X": np.float32, "cell_type": np.int64, "row": np.int64},
        load_sparse_tensor=work.output == "sparse" or in_loop,
        **options,
    )
    return Feed(loader, work.batch_size * max(workers, 1), densify_in_loop if in_loop else dict)
