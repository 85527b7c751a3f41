"""What the peers share: scipy rows to torch tensors, and torch's DataLoader around them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from numpy.typing import NDArray
from scipy.sparse import csr_matrix


def columns(obs: Any) -> dict[str, NDArray[np.int64]]:
    return {"cell_type": obs["cell_type"].array.codes.astype(np.int64), "row": np.array(obs["row"])}


def matrices(data: Any) -> dict[str, csr_matrix]:
    return {"X": data.X} if isinstance(data, AnnData) else {key: part.X for key, part in data.mod.items()}


def as_tensor(rows: csr_matrix, *, dense: bool) -> torch.Tensor:
    if dense:
        return torch.from_numpy(rows.toarray())
    parts = (torch.from_numpy(part) for part in (rows.indptr, rows.indices, rows.data))
    return torch.sparse_csr_tensor(*parts, size=rows.shape, check_invariants=False)


def densify_in_loop(batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Densify what workers sent sparse. This goes through scipy, which is faster at it than torch."""
    return {key: _dense(value) if value.is_sparse_csr else value for key, value in batch.items()}


def worker_options(workers: int, prefetch: int = 2) -> dict[str, Any]:
    """Workers outlive the epoch, so that no peer pays for starting them while it is timed."""
    if not workers:
        return {"num_workers": 0}
    return {
        "num_workers": workers,
        "persistent_workers": True,
        "prefetch_factor": prefetch,
        "multiprocessing_context": "fork",
    }


def _dense(value: torch.Tensor) -> torch.Tensor:
    parts = (value.values().numpy(), value.col_indices().numpy(), value.crow_indices().numpy())
    return as_tensor(csr_matrix(parts, shape=value.shape), dense=True)
