"""The dict that a pipe over cells yields."""

import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from torch.utils import _pytree

from cellpipes._values import pinning
from cellpipes._values.containers import convert_contents
from cellpipes._values.csr import CSR
from cellpipes._values.pinning import move_contents


class Batch(dict[str, Any]):
    """A dict of matrices, presence masks, obs columns and `"index"`, with one row for each cell.

    Printing it shows each value's shape, type and device. Like a dict, it is a pytree for torch.

    Examples
    --------
    >>> import torch, cellpipes
    >>> cellpipes.Batch(X=torch.zeros(256, 2000), index=torch.arange(256))
    Batch(
        X:      Tensor  (256, 2000)  float32  cpu
        index:  Tensor  (256,)       int64    cpu
    )
    """

    def __repr__(self) -> str:
        rows = [(f"{key}:", *_summary(value)) for key, value in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])

    def __missing__(self, key: object) -> NoReturn:
        hint = (
            f"An obs column comes only if it is asked for, as in cellpipes.open(data, obs=[{key!r}]), and a "
            "layer through matrices=."
            if isinstance(key, str)
            else 'To take some cells, index its values, as in batch["index"][:10].'
        )
        raise KeyError(f"The batch has no {key!r}; its keys are {list(self)}. {hint}")

    def copy(self) -> "Batch":
        """Return a shallow copy that is still a `Batch`.

        Examples
        --------
        >>> import torch, cellpipes
        >>> batch = cellpipes.Batch(X=torch.ones(2, 3))
        >>> batch.copy()["X"] is batch["X"]
        True
        """
        return type(self)(self)

    def pin_memory(self) -> "Batch":
        """Return a batch in which all that can be pinned is pinned. With no accelerator, nothing is.

        Examples
        --------
        >>> import torch, cellpipes
        >>> cellpipes.Batch(X=torch.ones(2), names=["a", "b"]).pin_memory()["names"]
        ['a', 'b']
        """
        return cast(Batch, convert_contents(self, pinning.pin))

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "Batch":
        """Return a batch with its tensors and matrices on `device`. Attached objects stay where they are.

        Parameters
        ----------
        device
            A torch device, its name, or the number of a GPU.
        non_blocking
            By default the host does not wait for copies from pinned memory to a CUDA GPU, since trainers such
            as Lightning call this with no options. Pass False if you will write to the pinned tensors
            afterwards.

        Examples
        --------
        >>> import torch, cellpipes
        >>> cellpipes.Batch(X=torch.ones(2, 3)).to("meta")
        Batch(
            X:  Tensor  (2, 3)  float32  meta
        )
        """
        return cast(Batch, move_contents(self, torch.device(device), non_blocking))


def _summary(value: object) -> tuple[str, str, str, str]:
    """Return a value's kind, shape, type and device. No value is read, so a GPU is not waited for."""
    kind = "CSR" if isinstance(value, CSR) else type(value).__name__
    if isinstance(value, torch.Tensor | CSR | np.ndarray):
        return kind, str(tuple(value.shape)), str(value.dtype).removeprefix("torch."), str(value.device)
    if isinstance(value, list | tuple | dict):
        return kind, f"({len(value)},)", "", ""
    return kind, reprlib.repr(value) if np.isscalar(value) else "", "", ""


def _from_leaves(values: Iterable[Any], keys: list[str]) -> Batch:
    return Batch(zip(keys, values, strict=True))


pinning.BUILT_IN[Batch] = convert_contents
_pytree.register_pytree_node(
    Batch,
    lambda batch: (list(batch.values()), list(batch)),
    _from_leaves,
    serialized_type_name="cellpipes.Batch",
    flatten_with_keys_fn=lambda batch: (
        [(_pytree.MappingKey(key), value) for key, value in batch.items()],
        list(batch),
    ),
)

# What a pipe yields. Python's own TypeVar takes a default only from 3.13.
if TYPE_CHECKING:
    import typing_extensions

    BatchT = typing_extensions.TypeVar("BatchT", default=Any, covariant=True)
else:
    BatchT = TypeVar("BatchT", covariant=True)
