"""The sparse matrix in a batch."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from cellpipes._imports import scipy
from cellpipes._matrix.matrix import RowSpans
from cellpipes._rowpass.numba_pass import densify_spans
from cellpipes._runtime.resources import DEFAULT_RESOURCES, Resources
from cellpipes._types import Array
from cellpipes._values import pinning
from cellpipes._values.canonical import canonical
from cellpipes._values.pinning import move_tensor
from cellpipes._values.ranges import require_room
from cellpipes._values.tensors import as_tensor, split

_NAME = "A sparse matrix in the batch"
_DENSIFY = "Add .densify() to the pipe, or call the matrix's .to_dense(), .to_torch() or .to_scipy()."


class _NotATensor:
    """Names the remedy for an attribute of tensors. `__getattr__` would slow the real attributes down."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, matrix: object, owner: type) -> NoReturn:
        raise AttributeError(f"A CSR is a sparse matrix, not a tensor, and has no .{self._name}. {_DENSIFY}")


class CSR:
    """Sparse rows as three tensors. Within a row, column numbers are sorted and do not repeat.

    Entries that a file repeats are summed. If such a sum does not fit the stored integer type, that batch is
    int64. A cache, a pipe to a CUDA GPU and `cellpipes repack` refuse such a sum.

    Parameters
    ----------
    matrix
        A two-dimensional scipy or torch sparse matrix. Repeated entries are summed, in a copy.

    Attributes
    ----------
    indptr, indices, data : torch.Tensor
        Row `i` has the values `data[indptr[i]:indptr[i + 1]]`, in the columns that `indices` gives.
    shape : tuple of int

    Examples
    --------
    >>> import numpy as np, scipy.sparse, cellpipes
    >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
    >>> matrix.indptr.tolist(), matrix.indices.tolist(), matrix.data.tolist()
    ([0, 1, 2], [1, 0], [2.0, 1.0])
    """

    __slots__ = ("data", "indices", "indptr", "shape")

    indptr: torch.Tensor
    indices: torch.Tensor
    data: torch.Tensor
    shape: tuple[int, int]

    def __init__(self, matrix: Any) -> None:
        is_torch = isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided
        if not (is_torch or scipy.sparse.issparse(matrix)) or matrix.ndim != 2:
            raise TypeError(f"CSR takes a 2-D scipy or torch sparse matrix, not {type(matrix).__name__}.")
        self.shape = (int(matrix.shape[0]), int(matrix.shape[1]))
        if is_torch:
            if matrix.layout != torch.sparse_coo:  # The conversion assumes that no entry repeats.
                matrix = matrix.to_sparse_coo()._coalesced_(False)
            summed = matrix.coalesce()
            (rows, columns), self.data = summed.indices(), summed.values()
            self.indptr = torch.searchsorted(rows, torch.arange(self.shape[0] + 1, device=rows.device))
            self.indices = columns
        else:
            arrays = canonical(scipy_spans(matrix), self.shape[1], _NAME, DEFAULT_RESOURCES, may_widen=True)
            self.indptr, self.indices, self.data = map(as_tensor, arrays)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> matrix.dtype
        torch.float32
        """
        return entries(self)[1].dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the three tensors.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> matrix.device
        device(type='cpu')
        """
        return self.indptr.device

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"CSR(shape={self.shape}, values={len(self.data)}, dtype={self.dtype}, device={self.device})"

    def __reduce__(self) -> tuple[object, ...]:
        return assemble, (self.indptr, self.indices, self.data, self.shape)

    def to_dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Return a dense tensor on the same device.

        Parameters
        ----------
        dtype
            The tensor's type. A value that it cannot hold raises `OverflowError`.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> matrix.to_dense().tolist()
        [[0.0, 2.0], [1.0, 0.0]]
        """
        return densify(self, dtype, DEFAULT_RESOURCES)

    def to_scipy(self) -> Any:
        """Return a copy as a `scipy.sparse.csr_matrix`.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> matrix.to_scipy().toarray().tolist()
        [[0.0, 2.0], [1.0, 0.0]]
        """
        arrays = (_numbers(self.data), self.indices.cpu().numpy(), self.indptr.cpu().numpy())
        # scipy prunes in place, and a matrix that `out=` made shares its indices with the input.
        return scipy.sparse.csr_matrix(arrays, shape=self.shape, copy=True)

    def to_torch(self) -> torch.Tensor:
        """Return a tensor of layout `torch.sparse_csr` on the same device.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, torch, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> (matrix.to_torch() @ torch.ones(2, 1)).tolist()
        [[2.0], [1.0]]
        """
        indptr = self.indptr.to(self.indices.dtype) if len(self.data) < 1 << 31 else self.indptr
        _pass_beta_warning()
        indices = self.indices if self.indices.dtype == indptr.dtype else self.indices.to(indptr.dtype)
        return torch.sparse_csr_tensor(
            indptr, indices, self.data, self.shape, device=self.device, check_invariants=False
        )

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "CSR":
        """Return the matrix on `device`.

        Parameters
        ----------
        device, non_blocking
            As in `Batch.to`.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> matrix.to("cpu") is matrix
        True
        """
        target = torch.device(device)
        return convert_parts(self, lambda part: move_tensor(part, target, non_blocking))

    def pin_memory(self) -> "CSR":
        """Return the matrix in pinned memory, or as it is if there is no accelerator.

        Examples
        --------
        >>> import numpy as np, scipy.sparse, cellpipes
        >>> matrix = cellpipes.CSR(scipy.sparse.csr_array(np.float32([[0, 2], [1, 0]])))
        >>> matrix.pin_memory().data.tolist()
        [2.0, 1.0]
        """
        return convert_parts(self, pinning.pin_tensor)

    if not TYPE_CHECKING:  # Type checkers should still see these mistakes.

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> NoReturn:
            name = getattr(function, "__name__", function)
            raise TypeError(f"torch's {name}() takes tensors, but got a sparse cellpipes.CSR. {_DENSIFY}")

        def __getitem__(self, which: Any) -> NoReturn:
            raise TypeError(f"A CSR is a sparse matrix that cannot be indexed or iterated. {_DENSIFY}")

        # What layers and first lines of a model ask of their input.
        dim, size, float, sum, mean, view, reshape, unsqueeze, numpy, toarray = (
            _NotATensor() for _ in range(10)
        )


class PaddedCSR(CSR):
    """A matrix on a device, whose number of values only that device knows so far.

    Its arrays end in unused entries, which our stages pass over. Asking for `indices` or `data` waits for
    the device, and cuts them off.
    """

    __slots__ = ("padded",)

    def __init__(
        self, indptr: torch.Tensor, indices: torch.Tensor, data: torch.Tensor, shape: tuple[int, int]
    ) -> None:
        self.indptr, self.shape = indptr, shape
        self.padded: tuple[torch.Tensor, torch.Tensor] | None = (indices, data)

    def __getattr__(self, name: str) -> torch.Tensor:
        # Python calls this only while the slot is empty.
        if name not in ("indices", "data") or self.padded is None:
            return object.__getattribute__(self, name)  # type: ignore[no-any-return]
        self._cut()
        return self.indices if name == "indices" else self.data

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("indices", "data"):
            self._cut()
        super().__setattr__(name, value)

    def _cut(self) -> None:
        if (padded := self.padded) is not None:
            count, self.padded = int(self.indptr[-1]), None
            self.indices, self.data = padded[0][:count], padded[1][:count]


@functools.cache
def _pass_beta_warning() -> None:
    """torch warns at a process's first CSR tensor. Filtering warnings for each would take longer than it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        torch.zeros((1, 1), device="cpu").to_sparse_csr()


def entries(matrix: CSR) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the columns and the values without waiting for a device, so perhaps with padding."""
    return (matrix.padded if isinstance(matrix, PaddedCSR) else None) or (matrix.indices, matrix.data)


def _is_padded(matrix: CSR) -> bool:
    return isinstance(matrix, PaddedCSR) and matrix.padded is not None


def with_values(matrix: CSR, values: torch.Tensor) -> CSR:
    """Return the matrix with new values in the place of those of `entries`."""
    make = PaddedCSR if _is_padded(matrix) else assemble
    return make(matrix.indptr, entries(matrix)[0], values, matrix.shape)


def assemble(indptr: torch.Tensor, indices: torch.Tensor, data: torch.Tensor, shape: tuple[int, int]) -> CSR:
    """Make a matrix of parts that are known to be canonical."""
    matrix = object.__new__(CSR)
    matrix.indptr, matrix.indices, matrix.data, matrix.shape = indptr, indices, data, shape
    return matrix


def split_evenly(matrix: CSR, n_values: list[int]) -> list[CSR]:
    """Cut a matrix into parts with equally many rows and these numbers of values, with no wait for a device.

    For a padded matrix the numbers are only bounds, and the parts are padded too.
    """
    count, (indices, data) = len(n_values), entries(matrix)
    size, make = len(matrix) // count, PaddedCSR if _is_padded(matrix) else assemble
    indptr = matrix.indptr.unfold(0, size + 1, size)
    if _is_padded(matrix):
        places = indptr[:, :1] + torch.arange(max(n_values), device=matrix.device)
        is_padding = places >= indptr[:, -1:]
        places.masked_fill_(is_padding, 0)
        indices, data = indices[places].flatten(), data[places].masked_fill_(is_padding, 0).flatten()
        n_values = [places.shape[1]] * count
    offsets = split((indptr - indptr[:, :1]).flatten(), [size + 1] * count)
    parts = zip(offsets, split(indices, n_values), split(data, n_values), strict=True)
    return [make(*arrays, (size, matrix.shape[1])) for arrays in parts]


def convert_parts(matrix: CSR, convert: Callable[[torch.Tensor], torch.Tensor]) -> CSR:
    old = (matrix.indptr, *entries(matrix))
    indptr, indices, data = map(convert, old)
    if indptr is old[0] and indices is old[1] and data is old[2]:
        return matrix
    return (PaddedCSR if _is_padded(matrix) else assemble)(indptr, indices, data, matrix.shape)


pinning.BUILT_IN[CSR] = convert_parts


def _numbers(data: torch.Tensor) -> Array:
    half = data.dtype in (torch.float16, torch.bfloat16)
    return (data.float() if half else data).numpy(force=True)


def _checked_spans(indptr: Array, indices: Array, data: Array, n_rows: int) -> RowSpans:
    """Users can change a matrix's arrays, and kernels trust their offsets."""
    indptr = np.ascontiguousarray(indptr, np.int64)
    if len(indptr) != n_rows + 1 or indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"{_NAME} has an indptr that decreases or does not fit its {n_rows} rows.")
    if indptr[-1] > min(len(indices), len(data)):
        raise ValueError(f"{_NAME} has an indptr that ends at {indptr[-1]}, past its indices or data.")
    return RowSpans(indptr[:-1], indptr[1:], np.ascontiguousarray(indices), np.ascontiguousarray(data), False)


def host_spans(matrix: CSR) -> RowSpans:
    return _checked_spans(matrix.indptr.numpy(), matrix.indices.numpy(), _numbers(matrix.data), len(matrix))


def scipy_spans(matrix: Any) -> RowSpans:
    rows = matrix.tocsr()
    data = rows.data.astype(np.float32) if rows.data.dtype == np.float16 else rows.data
    return _checked_spans(rows.indptr, rows.indices, data, rows.shape[0])


def row_numbers(matrix: CSR) -> torch.Tensor:
    """Return the row of each of the `entries`, with no wait for the device. Padding gets a row past all."""
    places = torch.arange(len(entries(matrix)[1]), device=matrix.device)
    return torch.searchsorted(matrix.indptr[1:].long(), places, right=True)


def runs_on_host(values: torch.Tensor) -> bool:
    """Return whether the numba kernels apply, or torch operations are needed."""
    return values.device.type == "cpu" and not values.requires_grad


def densify(matrix: CSR, dtype: torch.dtype, resources: Resources) -> torch.Tensor:
    values = entries(matrix)[1]
    if runs_on_host(values):
        return densify_spans(host_spans(matrix), matrix.shape[1], _NAME, dtype, resources)
    require_room(values, dtype, _NAME)
    return scatter(matrix, dtype)


def scatter(matrix: CSR, dtype: torch.dtype) -> torch.Tensor:
    """Densify with torch operations, and with no check that the values fit."""
    indices, values = entries(matrix)
    # No entry repeats, so half floats need no accumulation. Padding goes to a spare row.
    n_rows, width = matrix.shape
    out = torch.zeros((n_rows + _is_padded(matrix), width), dtype=dtype, device=matrix.device)
    out.index_put_((row_numbers(matrix), indices.long()), values.to(dtype))
    return out[:n_rows] if len(out) > n_rows else out
