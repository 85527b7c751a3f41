"""The sample of real cells from which scvi-tools estimates a new model's priors."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, vstack

from cellpipes import CSR, Cells
from cellpipes.scvi._inputs import ModelInputs
from cellpipes.scvi._stand_ins import FEWEST_PER_LABEL, container

SAMPLE_SIZE = 2048  # Enough cells for the means and variances that scvi-tools takes as priors.
_FEWEST_PER_BATCH = 32  # scvi-tools estimates priors for each batch.


def sample(
    cells: Cells,
    inputs: ModelInputs,
    keys: Mapping[str, str],
    size: int,
    seed: int,
    arguments: Mapping[str, Any],
) -> AnnData | MuData:
    """Read about `size` random cells, equally many from each batch, and a few with each other label.

    `keys` names each modality's matrix, and `arguments` are those of the setup that will read the sample.
    """
    columns = inputs.columns(cells)
    batches = np.zeros(len(cells), np.int64) if inputs.batch_key is None else columns[inputs.batch_key]
    order = np.random.default_rng(seed).permutation(len(cells))
    share = max(size // len(np.unique(batches)), _FEWEST_PER_BATCH)
    chosen = np.zeros(len(cells), bool)
    for codes, count in [(batches, share), *((columns[key], FEWEST_PER_LABEL) for key in inputs.categories)]:
        chosen[order[pd.Series(order).groupby(codes[order]).cumcount().to_numpy() < count]] = True
    if "protein" in keys:
        _add_rare_proteins(cells, inputs, keys, batches, chosen)
    obs = {key: values[chosen] for key, values in columns.items()}
    parts = list(_read(cells.subset(chosen), inputs, keys))
    matrices = {
        role: vstack([part[role] for part in parts], format="csr")
        if role in keys
        else csr_matrix((chosen.sum(), len(modality.features)), dtype=np.float32)
        for role, modality in inputs.modalities.items()
    }
    return container(inputs, matrices, obs, arguments)


def _read(cells: Cells, inputs: ModelInputs, keys: Mapping[str, str]) -> Iterator[dict[str, csr_matrix]]:
    pipe, keys = inputs.select(cells.batch(256), keys)
    for batch in pipe:
        yield {role: _as_scipy(batch[key].to("cpu")) for role, key in keys.items()}


def _as_scipy(matrix: CSR | torch.Tensor) -> csr_matrix:
    values = matrix.to_scipy() if isinstance(matrix, CSR) else matrix.numpy()
    return csr_matrix(values, dtype=np.float32, copy=True)


def _add_rare_proteins(
    cells: Cells,
    inputs: ModelInputs,
    keys: Mapping[str, str],
    batches: NDArray[Any],
    chosen: NDArray[np.bool_],
) -> None:
    """Choose cells until each batch shows every protein that it has, or scvi-tools would mask the rest."""
    seen = np.zeros((batches.max() + 1, len(inputs.modalities["protein"].features)), bool)

    def look_through(positions: NDArray[Any]) -> None:
        start = 0
        for part in _read(cells.subset(positions), inputs, keys) if len(positions) else ():
            rows, proteins = part["protein"].nonzero()
            owners = positions[start + rows]
            is_new = ~seen[batches[owners], proteins]
            pairs = np.ravel_multi_index((batches[owners[is_new]], proteins[is_new]), seen.shape)
            pairs, first = np.unique(pairs, return_index=True)
            seen.flat[pairs], chosen[owners[is_new][first]] = True, True
            start += part["protein"].shape[0]

    look_through(np.flatnonzero(chosen))
    has_proteins = cells.present[keys["protein"]]
    look_through(np.flatnonzero(has_proteins & ~chosen & np.take(~seen.all(axis=1), batches)))
