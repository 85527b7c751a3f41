"""The GPU path with no GPU: tensors stay on the CPU, and Triton's driver drops each launch.

It replaces private names of cellpipes wherever they are, so that it also serves an earlier checkout.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import anndata
import numpy as np
import scipy.sparse
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cellpipes
from benchmarks.processes import keep_freed_memory
from benchmarks.study import drain


class _Upload:
    """Copies on the thread that starts it, as for a CUDA GPU, and has no streams."""

    is_shared = False

    def __init__(self, device: torch.device, copy: Callable[[], Any], **options: Any) -> None:
        self._value = copy()

    def receive(self, tensors_of: object) -> Any:
        return self._value


_STAND_INS = {
    "Upload": _Upload,
    "takes_packed_rows": lambda device: True,
    "_as_device": lambda device: device and torch.device(device),
    "runs_triton": lambda device: device.type == "cpu",
    "_agree": lambda *results: True,  # A kernel that never runs cannot pass its check.
}


class StubbedGpu:
    """Pipes from a cache on the device, for the cellpipes in `source`."""

    def __init__(self, source: Path, dataset: Path, n_genes: int) -> None:
        if not Path(cellpipes.__file__).is_relative_to(source):
            raise ImportError(f"cellpipes was imported from {cellpipes.__file__}, and not from {source}.")
        keep_freed_memory()
        self._launches = 0
        self._stub_driver()
        self._cells = cellpipes.open(dataset).cache()
        for module in [each for name, each in sys.modules.items() if name.startswith("cellpipes.")]:
            vars(module).update({name: _STAND_INS[name] for name in _STAND_INS.keys() & vars(module).keys()})
        # As many cells as `benchmarks.gpu` takes. Their values are never read, so they have few.
        n_cells = 150_000
        counts = scipy.sparse.csr_matrix(np.ones((n_cells, 1), np.float32))
        counts.resize(n_cells, len(self._cells.var["X"]))
        cells = cellpipes.open(anndata.AnnData(counts)).assign(label=np.zeros(n_cells, np.int64))
        batches = cells.cache(device="cpu").shuffle(seed=0).batch(256)
        prepared = batches.normalize("X").log1p("X").select("X", np.arange(n_genes)).densify()
        pipes = {"dense": batches.densify(), "prepared": prepared, "mapped": prepared.map(lambda each: each)}
        self._loaders = {name: pipe.loader() for name, pipe in pipes.items()}

    def _stub_driver(self) -> None:
        os.environ["TRITON_INTERPRET"] = "0"
        import triton
        from triton.backends.compiler import GPUTarget

        def launch(*arguments: object) -> None:
            self._launches += 1

        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            launcher_cls=lambda source, metadata: launch,
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
                load_binary=lambda *binary: (1, 1, 0, 0, 1024),
                unload_module=lambda module: None,
            ),
        )
        triton.runtime.driver.set_active(driver)

    def microseconds(self, name: str) -> float:
        """Return the CPU time that this thread takes for a batch, over one epoch."""
        loader, before, began = self._loaders[name], self._launches, time.thread_time()
        drain(loader)
        seconds = time.thread_time() - began
        if self._launches == before:
            raise RuntimeError("The batches were made without Triton's kernels.")
        return 1e6 * seconds / len(loader)

    def token_operations(self) -> float:
        """Count the torch operations for a batch of tokens, from packed rows on the meta device."""
        pipe = self._cells.cache(device="meta").shuffle(seed=0).batch(256).bin("X", 51)
        pipe = pipe.tokenize("X", 1200, values=True).mask_tokens("X", 0.15, token=-1, values=True)
        with pipe.loader() as loader, _Counting() as counting:
            return next(counting.count / step for step, _ in enumerate(loader, 1) if step == len(loader))

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.shutdown()


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operation(*args, **(kwargs or {}))
