"""The stages that pin batches and move them to a device."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from cellpipes._engine.stage import BatchInfo, Future, InFlight, Job, Stage
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.threads import is_pool_thread
from cellpipes._stages.schema import DescribedStage, Schema
from cellpipes._values import accelerator, pinning
from cellpipes._values.batch import Batch
from cellpipes._values.csr import CSR
from cellpipes._values.pinning import move
from cellpipes._values.streams import Upload

_WRONG_PROCESS = "would run in a worker of torch's DataLoader, where"


def _pinning_index() -> int | None:
    return accelerator.current_index() if accelerator.can_pin() else None


def _starts_pinning(resources: Resources) -> bool:
    """Return whether there is an accelerator to pin for, and make it this thread's if the thread is ours."""
    if resources.device_index is not None and is_pool_thread():
        accelerator.use_index(resources.device_index)
    return resources.device_index is not None


def require_cuda(device: torch.device) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"The device {str(device)!r} needs a CUDA GPU, and torch finds none.")


def cuda_index(device: torch.device) -> int | None:
    """Return the CUDA GPU that `device` means on this thread now, or None for any other device."""
    if device.type != "cuda":
        return None
    require_cuda(device)
    return torch.cuda.current_device() if device.index is None else device.index


@dataclass(frozen=True, eq=False, repr=False)
class PinningStage(Stage):
    """A stage that can build its results in pinned memory."""

    pinned: bool = field(default=False, kw_only=True)

    def device_index(self) -> int | None:
        return _pinning_index() if self.pinned else None

    def pinned_copy(self) -> Self:
        twin = copy.copy(self)
        object.__setattr__(twin, "pinned", True)
        return twin

    def with_pinning(self, resources: Resources) -> Resources:
        return resources._replace(pins=True) if self.pinned and _starts_pinning(resources) else resources


@dataclass(frozen=True, eq=False, repr=False)
class PinStage(DescribedStage):
    handlers: Mapping[type, pinning.Handler]
    # The batches hold only our own types, so no user's `pin_memory` can be met.
    plain_batches: bool

    name = "pin"
    main_process_only = True

    def __post_init__(self) -> None:
        for kind, handler in self.handlers.items():
            if not isinstance(kind, type) or not callable(handler):
                raise TypeError(f"handlers maps types to functions, not {kind!r} to {handler!r}.")

    def _handles(self, *kinds: type) -> bool:
        return any(
            issubclass(kind, handled) for kind in kinds for handled in {**pinning.REGISTERED, **self.handlers}
        )

    @property
    def calls_user_code(self) -> bool:
        return not self.plain_batches or self._handles(Batch, CSR, torch.Tensor, list)

    @property
    def is_cellwise(self) -> bool:  # type: ignore[override]
        return not self.calls_user_code

    @property
    def pins_every_tensor(self) -> bool:
        return not self._handles(torch.Tensor)

    def schema_after(self, schema: Schema) -> Schema:
        return replace(schema, is_complete=False) if self.handlers else schema

    def device_index(self) -> int | None:
        return _pinning_index()

    def in_torch_worker(self) -> tuple[Stage, ...]:
        if self.handlers:
            raise RuntimeError(
                f".pin(handlers=...) {_WRONG_PROCESS} pinning is lost. Use .loader(workers=...), or give "
                "your types a pin_memory() method and pass pin_memory=True to the DataLoader."
            )
        return ()

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        if self.calls_user_code or _starts_pinning(resources):
            with accelerator.using(resources.device_index):
                return pinning.pin(batch, self.handlers)
        return batch


@dataclass(frozen=True, eq=False, repr=False)
class MoveStage(DescribedStage):
    device: torch.device

    name = "to"
    main_process_only = True
    moves_to_device = chooses_device = True
    is_cellwise = True

    @classmethod
    def of(cls, device: torch.device | str | int) -> Self:
        if isinstance(device, torch.dtype):
            raise TypeError(f".to() takes a device. For another type, write .densify(dtype={device}).")
        return cls(torch.device(device))

    def __repr__(self) -> str:
        return f"to({str(self.device)!r})"

    def schema_after(self, schema: Schema) -> Schema:
        return schema

    def in_torch_worker(self) -> tuple[Stage, ...]:
        raise RuntimeError(
            f".to() {_WRONG_PROCESS} CUDA must not start. Use .loader(workers=...), or remove .to() and call "
            "batch.to(device) in the training loop."
        )

    def device_index(self) -> int | None:
        return cuda_index(self.device)

    def launcher(self) -> Callable[[Callable[[], InFlight]], Future] | None:
        index = cuda_index(self.device)
        return None if index is None else lambda work: _Copy(torch.device("cuda", index), work)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        # Only CUDA's copies are waited for below; one towards the CPU could be read before it had finished.
        return move(batch, self.device, non_blocking=self.device.type == "cuda")


class _Copy:
    """A batch's copy to the GPU, queued on a side stream while the step before it trains."""

    def __init__(self, device: torch.device, work: Callable[[], InFlight]) -> None:
        self._upload = Upload(device, work, after_queued=True)

    def result(self) -> Job:
        return [self._upload.receive(lambda item: item.value)]

    def cancel(self) -> bool:
        return False
