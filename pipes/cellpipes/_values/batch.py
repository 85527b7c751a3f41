"""The dict that a pipe over cells yields."""

from typing import Any, cast

import torch

from cellpipes._values import pinning
from cellpipes._values.containers import convert_contents
from cellpipes._values.moving import move_contents


class Batch(dict[str, Any]):
    """A dict of matrices, presence masks, obs columns and `"index"`, with one row for each cell."""

    def copy(self) -> "Batch":
        """Give a shallow copy that is still a `Batch`."""
        return type(self)(self)

    def pin_memory(self) -> "Batch":
        """Give a batch in which all that can be pinned is pinned."""
        return cast(Batch, convert_contents(self, pinning.pin))

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> "Batch":
        """Give a batch with its tensors and matrices on `device`. Attached objects stay where they are.

        By default the host does not wait for copies from pinned memory to a CUDA GPU, since trainers such as
        Lightning call this with no options. Pass False if you will write to the pinned tensors afterwards.
        """
        return cast(Batch, move_contents(self, torch.device(device), non_blocking))


pinning.BUILT_IN[Batch] = convert_contents
