"""The dict that a pipe over cells yields."""

from typing import Any, NoReturn, cast

import torch

from cellpipes._values import pinning
from cellpipes._values.containers import convert_contents
from cellpipes._values.pinning import move_contents


class Batch(dict[str, Any]):
    """A dict of matrices, presence masks, obs columns and `"index"`, with one row for each cell."""

    def __missing__(self, key: object) -> NoReturn:
        hint = (
            f"An obs column comes only if it is asked for, as in cellpipes.open(data, obs=[{key!r}]), and a "
            "layer through matrices=."
            if isinstance(key, str)
            else 'To take some cells, index its values, as in batch["index"][:10].'
        )
        raise KeyError(f"The batch has no {key!r}; its keys are {list(self)}. {hint}")

    def copy(self) -> "Batch":
        """Return a shallow copy that is still a `Batch`."""
        return type(self)(self)

    def pin_memory(self) -> "Batch":
        """Return a batch in which all that can be pinned is pinned."""
        return cast(Batch, convert_contents(self, pinning.pin))

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "Batch":
        """Return a batch with its tensors and matrices on `device`. Attached objects stay where they are.

        By default the host does not wait for copies from pinned memory to a CUDA GPU, since trainers such as
        Lightning call this with no options. Pass False if you will write to the pinned tensors afterwards.
        """
        return cast(Batch, move_contents(self, torch.device(device), non_blocking))


pinning.BUILT_IN[Batch] = convert_contents
