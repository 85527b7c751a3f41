"""From packed rows on a device to a batch's matrix: by a Triton kernel that has proved right, or by torch.

Triton is imported only where it is used, since it may be missing and takes long to import.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from cellpipes._errors import warn
from cellpipes._matrix.matrix import RowSpans
from cellpipes._packed.rows import pack_apart, row_table
from cellpipes._packed.torch_decoder import DeviceRows, decode_with_torch
from cellpipes._rowpass import torch_pass
from cellpipes._rowpass.instructions import MULTIPLY, SELECT, STANDARDIZE
from cellpipes._rowpass.operations import (
    CellNumbers,
    Densify,
    Operation,
    Select,
    Standardize,
    cell_numbers,
    is_safe,
    new_numbers,
    widest_float,
)
from cellpipes._rowpass.plan import RowPass, plan_pass
from cellpipes._runtime.resources import DEFAULT_RESOURCES
from cellpipes._types import Array
from cellpipes._values.csr import CSR, assemble, entries
from cellpipes._values.tensors import TORCH_TYPES, batch_dtype

Decode: TypeAlias = Callable[[DeviceRows, CellNumbers], CSR | torch.Tensor]

# The memory that torch operations take for each entry. On the CPU, the token stages peak at about 115 bytes.
TORCH_BYTES = 128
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
    operations: tuple[Operation, ...]
    # What the kernel does as it decodes, if that ends in a dense matrix, and what torch does after it.
    row_pass: RowPass | None
    rest: tuple[Operation, ...]

    def needs_checks(self, rows: DeviceRows) -> bool:
        return not is_safe(self.operations, TORCH_TYPES[batch_dtype(self.stored)], False, rows.known)

    def working_bytes(self, rows: DeviceRows, is_final: bool) -> int:
        """Estimate the memory that it takes. Unless the result `is_final`, torch operations work on it."""
        if self.rest or _choose_decoder(self, rows.packed.device) == self.run_with_torch:
            is_dense = any(isinstance(each, Densify | Standardize) for each in self.operations)
            widest = max([self.width, *(len(each) for each in self.operations if isinstance(each, Select))])
            return TORCH_BYTES * (rows.n_rows * widest if is_dense else rows.n_values)
        if self.row_pass is None or self.row_pass.densify is None:
            entries, size = rows.n_values, 4 + batch_dtype(self.stored).itemsize
        else:
            entries, size = rows.n_rows * self.row_pass.widths[-1], self.row_pass.densify.itemsize
        # The training loop still holds a view of the result before this one.
        return entries * (2 * size if is_final else TORCH_BYTES)

    def run(self, rows: DeviceRows, labels: Mapping[str, torch.Tensor]) -> CSR | torch.Tensor:
        """Make the matrix. On a GPU, that of the rows must be the current one.

        `labels` may be empty if no operation takes a number for each cell.
        """
        device = rows.packed.device
        numbers = cell_numbers(self.operations, labels, rows.n_rows, device) if labels else {}
        if self.needs_checks(rows):
            return torch_pass.apply_checked(self.operations, unpack(rows, self.width, self.stored), numbers)
        matrix = _choose_decoder(self, device)(rows, numbers)
        return torch_pass.apply(self.rest, matrix, numbers) if self.rest else matrix

    def run_with_torch(self, rows: DeviceRows, numbers: CellNumbers) -> CSR | torch.Tensor:
        fused = self.row_pass.operations if self.row_pass else ()
        return torch_pass.apply(fused, unpack(rows, self.width, self.stored), numbers)


@functools.lru_cache(maxsize=128)
def plan_device_pass(
    operations: tuple[Operation, ...], width: int, stored: np.dtype[Any], is_dense: bool
) -> DevicePass:
    if is_dense:
        # It was packed as its non-zeros, so it is densified first, which the operations can fuse with.
        operations = (Densify(TORCH_TYPES[batch_dtype(stored)]), *operations)
    row_pass = plan_pass(operations, width, batch_dtype(stored), False)
    if row_pass.densify in _TOLERANCES or is_dense:
        return DevicePass(width, stored, operations, row_pass, row_pass.rest)
    return DevicePass(width, stored, operations, None, operations)


def unpack(rows: DeviceRows, width: int, stored: np.dtype[Any]) -> CSR:
    return assemble(*decode_with_torch(rows, width, stored), (rows.n_rows, width))


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.lru_cache(maxsize=128)
def _choose_decoder(plan: DevicePass, device: torch.device) -> Decode:
    """Return the kernel if it compiles and agrees with torch on a few rows. This waits, once."""
    if not runs_triton(device) or plan.width >= 1 << 31:
        return plan.run_with_torch
    sample = _sample_rows(plan, device)
    expected = plan.run_with_torch(*sample)
    try:
        decode = (
            dense_kernel(plan.row_pass, plan.stored, device)
            if plan.row_pass
            else _sparse_kernel(plan.width, plan.stored, device)
        )
        results = decode(*sample), decode(*sample)  # A `_Launcher` starts its first launch in another way.
        if all(_agree(result, expected, plan.row_pass) for result in results):
            return decode
        cause = "gave other values than torch on a few rows. Please report this"
    except Exception as error:  # Triton, its compiler and the driver raise errors of many types.
        cause = f"cannot run here ({type(error).__name__}: {str(error).strip()[-300:]})"
    warn(
        f"cellpipes' Triton kernel for {device} {cause}. Batches are made with torch operations instead, "
        "which give the same values and are slower."
    )
    return plan.run_with_torch


def _sample_rows(plan: DevicePass, device: torch.device) -> tuple[DeviceRows, CellNumbers]:
    random = np.random.default_rng(0)
    chosen = [
        np.sort(random.choice(plan.width, min(size, plan.width), replace=False)) for size in _CHECKED_SIZES
    ]
    indptr = np.cumsum([0, *map(len, chosen)])
    values = random.choice([0, 0.5, 1, 1, 2, 3, 100, 30_000], indptr[-1])
    values = (values if plan.stored.itemsize > 1 else values.clip(max=100)).astype(plan.stored)
    spans = RowSpans(indptr[:-1], indptr[1:], np.concatenate(chosen).astype(np.int32), values, owned=False)
    offsets, sizes, buffer = pack_apart(spans, plan.width, "A sample", DEFAULT_RESOURCES)
    table = row_table(offsets[:-1], sizes)
    packed, pairs = (torch.from_numpy(array.ravel()).to(device) for array in (buffer, table))
    given = torch.tensor(_CHECKED_NUMBERS, dtype=widest_float(device), device=device)
    per_cell = dict.fromkeys(plan.row_pass.per_cell if plan.row_pass else (), given)
    return DeviceRows(packed, pairs, 0, len(chosen), len(values)), per_cell


def _agree(found: CSR | torch.Tensor, expected: CSR | torch.Tensor, row_pass: RowPass | None) -> bool:
    if isinstance(found, CSR) and isinstance(expected, CSR):
        parts = zip((found.indptr, *entries(found)), (expected.indptr, *entries(expected)), strict=True)
        return all(torch.equal(ours, theirs) for ours, theirs in parts)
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


class _Launcher:
    """Launches a kernel on one GPU, with the same types and constants each time, and with whole allocations.

    For such arguments Triton's JIT always finds the same compiled kernel, which takes it some 30 µs.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: Any = None

    def __call__(self, n_rows: int, *arguments: object) -> None:
        if self._compiled is not None:
            self._compiled[n_rows, 1, 1](*arguments)
            return
        from cellpipes._packed.triton_decoder import WARPS

        # Triton 3.9 warns unless it is told whether to fuse.
        compiled = self._kernel[(n_rows,)](*arguments, num_warps=WARPS, enable_fp_fusion=True)
        # The interpreter compiles nothing, and Triton 3.2 compiles a kernel that takes no constants.
        if compiled is not None and len(compiled.src.signature) == len(arguments):
            self._compiled = compiled


def _triton_type(dtype: np.dtype[Any]) -> object:
    import triton.language

    return getattr(triton.language, "uint8" if dtype.kind == "b" else dtype.name)


def dense_constants(row_pass: RowPass, stored: np.dtype[Any]) -> tuple[object, ...]:
    """Return the constant arguments of `decode_dense`."""
    from cellpipes._rowpass.triton_kernels import MOST_INSTRUCTIONS

    codes = [each.code for each in row_pass.instructions]
    if len(codes) > MOST_INSTRUCTIONS.value:
        raise ValueError(f"it takes up to {MOST_INSTRUCTIONS.value} steps, and this pipe has {len(codes)}")
    standardizes = int(STANDARDIZE in codes)
    length, digits, slots, n_given = len(codes) - standardizes, 0, 0, 0
    for step, each in enumerate(row_pass.instructions[:length]):
        digits += each.code * 256**step
        slots += (codes[:step].count(MULTIPLY) if each.code == MULTIPLY else n_given) * 256**step
        n_given += each.per_cell is not None
    first_select = codes.index(SELECT) if SELECT in codes else length
    types = _triton_type(stored), _triton_type(row_pass.dtype)
    return *types, digits, length, first_select, slots, len(row_pass.per_cell), standardizes


def _numbers_by_step(row_pass: RowPass) -> list[Array]:
    """Return each stored column's number before each instruction, and at the end."""
    steps, widths = [np.arange(row_pass.width, dtype=np.int32)], iter(row_pass.widths)
    for each in row_pass.instructions:
        numbers = steps[-1]
        if each.sources is not None:
            numbers = np.where(numbers >= 0, new_numbers(each.sources, next(widths))[numbers], -1)
        steps.append(numbers)
    return steps


def _feature_tables(row_pass: RowPass) -> tuple[Array | None, Array | None]:
    """Return the `weights` and `measured` of `decode_dense`."""
    weights: list[Array] = []
    measured = None
    for each, numbers in zip(row_pass.instructions, _numbers_by_step(row_pass), strict=False):
        if each.weights is not None and each.measured is not None:
            weights.insert(0, each.weights.ravel())
            measured = np.ascontiguousarray(each.measured, np.uint8)
        elif each.weights is not None:
            weights.append(each.weights[0, numbers])
    return np.concatenate(weights).astype(row_pass.dtype) if weights else None, measured


def dense_kernel(row_pass: RowPass, stored: np.dtype[Any], device: torch.device) -> Decode:
    from cellpipes._rowpass.triton_kernels import decode_dense

    dtype, out_width, per_cell = row_pass.densify, row_pass.widths[-1], row_pass.per_cell
    numbers = np.stack(_numbers_by_step(row_pass)) if len(row_pass.widths) > 1 else np.zeros(1, np.int32)
    targets = np.array([*(each.target for each in row_pass.instructions), 0.0])
    tables = [
        None if array is None else torch.from_numpy(array).to(device)
        for array in (numbers, targets, *_feature_tables(row_pass))
    ]
    fixed = (*tables, row_pass.width, out_width, *dense_constants(row_pass, stored))
    launch = _Launcher(decode_dense)

    def decode(rows: DeviceRows, given: CellNumbers) -> torch.Tensor:
        out = torch.empty((rows.n_rows, out_width), dtype=dtype, device=device)
        stacked = torch.stack([given[source] for source in per_cell], dim=1) if per_cell else None
        if rows.n_rows and out_width:
            launch(rows.n_rows, rows.packed, rows.table, rows.first, out, stacked, *fixed)
        return out

    return decode


def _sparse_kernel(width: int, stored: np.dtype[Any], device: torch.device) -> Decode:
    from cellpipes._packed.triton_decoder import decode_sparse

    stored_type, dtype = _triton_type(stored), TORCH_TYPES[batch_dtype(stored)]
    launch = _Launcher(decode_sparse)

    def decode(rows: DeviceRows, given: CellNumbers) -> CSR | torch.Tensor:
        if not rows.n_values:
            return unpack(rows, width, stored)  # Triton takes no empty tensors.
        indptr = torch.empty(rows.n_rows + 1, dtype=torch.int64, device=device)
        indices = torch.empty(rows.n_values, dtype=torch.int32, device=device)
        data = torch.empty(rows.n_values, dtype=dtype, device=device)
        launch(rows.n_rows, rows.packed, rows.table, rows.first, indptr, indices, data, stored_type)
        return assemble(indptr, indices, data, (rows.n_rows, width))

    return decode
