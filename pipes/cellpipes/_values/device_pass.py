"""From packed rows on a device to a batch's matrix: by a Triton kernel that has proved right, or by torch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cellpipes._errors import warn
from cellpipes._kernels import packing
from cellpipes._kernels.instructions import STANDARDIZE
from cellpipes._matrix.matrix import RowSpans
from cellpipes._runtime.resources import DEFAULT_RESOURCES
from cellpipes._values import transforms_torch
from cellpipes._values.csr import CSR
from cellpipes._values.device_kernels import Decode, dense_kernel, sparse_kernel
from cellpipes._values.device_rows import DeviceRows, unpack, write_table
from cellpipes._values.operations import Densify, Operation, cell_numbers, is_safe, widest_float
from cellpipes._values.packed import pack
from cellpipes._values.plan_pass import plan_pass
from cellpipes._values.row_pass import RowPass
from cellpipes._values.tensors import TORCH_TYPES, batch_dtype

# The kernel's results for each type, and how far they may lie from torch's. Others must be equal.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Rows for the check: empty, short enough for long gaps, and longer than the kernel's block.
_CHECKED_SIZES = (0, 3, 40, 2500)
# Their given numbers. Every instruction that takes one accepts these.
_CHECKED_NUMBERS = (1, 0, 1, 1)


@dataclass(frozen=True, eq=False)
class DevicePass:
    """How one matrix of a batch is made on a device."""

    width: int
    stored: np.dtype[Any]
    # What the kernel does as it decodes, which ends in a dense matrix; or nothing, for a sparse one.
    fused: tuple[Operation, ...]
    row_pass: RowPass | None
    # What torch operations do after that.
    rest: tuple[Operation, ...]

    def run(self, rows: DeviceRows, labels: Mapping[str, torch.Tensor]) -> CSR | torch.Tensor:
        device = rows.packed.device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current GPU, wherever its tensors are.
                return self.run(rows, labels)
        if self.rest or (self.row_pass and self.row_pass.per_cell):
            rows = rows._replace(per_cell=cell_numbers(self.fused + self.rest, labels, rows.n_rows, device))
        operations = self.fused + self.rest
        if not is_safe(operations, TORCH_TYPES[batch_dtype(self.stored)], False, rows.known):
            unpacked = unpack(rows, self.width, self.stored)
            return transforms_torch.apply_checked(
                operations, unpacked, rows.per_cell, "A matrix in the batch"
            )
        matrix = _choose_decoder(self, device)(rows)
        return transforms_torch.apply(self.rest, matrix, rows.per_cell) if self.rest else matrix

    def decode_with_torch(self, rows: DeviceRows) -> CSR | torch.Tensor:
        return transforms_torch.apply(self.fused, unpack(rows, self.width, self.stored), rows.per_cell)


@functools.lru_cache(maxsize=128)
def plan_device_pass(
    operations: tuple[Operation, ...], width: int, stored: np.dtype[Any], is_dense: bool
) -> DevicePass:
    if is_dense:
        # It was packed as its non-zeros, so it is densified first, which the operations can fuse with.
        operations = (Densify(TORCH_TYPES[batch_dtype(stored)]), *operations)
    row_pass = plan_pass(operations, width, batch_dtype(stored), False)
    if row_pass.densify in _TOLERANCES or is_dense:
        fused = operations[: len(operations) - len(row_pass.rest)]
        return DevicePass(width, stored, fused, row_pass, row_pass.rest)
    return DevicePass(width, stored, (), None, operations)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.lru_cache(maxsize=128)
def _choose_decoder(plan: DevicePass, device: torch.device) -> Decode:
    """Return the kernel if it compiles and agrees with torch on a few rows. This waits, once."""
    if not runs_triton(device) or plan.width >= 1 << 31:
        return plan.decode_with_torch
    sample = _sample_rows(plan, device)
    expected = plan.decode_with_torch(sample)
    try:
        decode = (
            dense_kernel(plan.row_pass, plan.stored, device)
            if plan.row_pass
            else sparse_kernel(plan.width, plan.stored, device)
        )
        if _agree(decode(sample), expected, plan.row_pass):
            return decode
        cause = "gave other values than torch on a few rows. Please report this"
    except Exception as error:  # Triton, its compiler and the driver raise errors of many types.
        cause = f"cannot run here ({type(error).__name__}: {str(error).strip()[-300:]})"
    warn(
        f"cellpipes' Triton kernel for {device} {cause}. Batches are made with torch operations instead, "
        "which give the same values and are slower."
    )
    return plan.decode_with_torch


def _sample_rows(plan: DevicePass, device: torch.device) -> DeviceRows:
    random = np.random.default_rng(0)
    chosen = [
        np.sort(random.choice(plan.width, min(size, plan.width), replace=False)) for size in _CHECKED_SIZES
    ]
    indptr = np.cumsum([0, *map(len, chosen)])
    values = random.choice([0, 0.5, 1, 1, 2, 3, 100, 30_000], indptr[-1])
    values = (values if plan.stored.itemsize > 1 else values.clip(max=100)).astype(plan.stored)
    spans = RowSpans(indptr[:-1], indptr[1:], np.concatenate(chosen).astype(np.int32), values, owned=False)
    buffer = np.zeros(packing.most_bytes(len(chosen), len(values), plan.width, values.itemsize), np.uint8)
    offsets, table = np.zeros(len(chosen) + 1, np.int64), np.empty((len(chosen) + 1, 2), np.int64)
    sizes = pack(spans, plan.width, "A sample", DEFAULT_RESOURCES, offsets, buffer)
    write_table(offsets[:-1], sizes, table)
    packed, pairs = (torch.from_numpy(array.ravel()).to(device) for array in (buffer, table))
    given = torch.tensor(_CHECKED_NUMBERS, dtype=widest_float(device), device=device)
    per_cell = dict.fromkeys(plan.row_pass.per_cell if plan.row_pass else (), given)
    return DeviceRows(packed, pairs, 0, len(chosen), len(values), per_cell=per_cell)


def _agree(found: CSR | torch.Tensor, expected: CSR | torch.Tensor, row_pass: RowPass | None) -> bool:
    if isinstance(found, CSR) and isinstance(expected, CSR):
        return all(
            torch.equal(getattr(found, part), getattr(expected, part))
            for part in ("indptr", "indices", "data")
        )
    assert isinstance(found, torch.Tensor)
    assert isinstance(expected, torch.Tensor)
    tolerance = _TOLERANCES.get(expected.dtype, 0.0)
    ours, theirs = (matrix.double().numpy(force=True) for matrix in (found, expected))
    slack = np.array(tolerance / 1000)
    last = row_pass.instructions[-1] if row_pass and row_pass.instructions else None
    if last and last.code == STANDARDIZE and last.weights is not None:
        # A value near its mean keeps the rounding error that it had before the mean was subtracted.
        slack = slack + tolerance * np.abs(last.weights.prod(axis=0))
    return bool(np.isclose(ours, theirs, rtol=tolerance, atol=slack, equal_nan=True).all())
