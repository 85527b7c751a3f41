"""`parallel`."""

from contextlib import AbstractContextManager

from cellpipes._parallel.block import block


def parallel(over: object = None) -> AbstractContextManager[None]:
    """Divide passes and the building of cache folders among ranks or workers, inside a `with` block.

    That covers `qc`, `statistics`, `highly_variable`, `pca`, the median of `normalize`, and `cache` with a
    folder. Their results are equal to the bit to those of one process. Loaders are not affected.

    With ranks, all must enter the block and make the same calls, and all get the results. An error on one
    raises on all. Workers need the same version of cellpipes, and the files at the same paths.

    Parameters
    ----------
    over
        A `dask.distributed.Client`, a `concurrent.futures.Executor`, or a process group. By default all
        ranks of `torch.distributed`, or this process alone if that is not initialised.

    Examples
    --------
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> import cellpipes, cellpipes.simulate
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(300))
    >>> with ThreadPoolExecutor(2) as pool, cellpipes.parallel(pool):
    ...     qc = cells.qc("rna")
    >>> qc.equals(cells.qc("rna"))
    True
    """
    return block(over)
