"""The stages that pin batches and move them to a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from cellpipes._loading.parts import Item, Pending, Stage, Step
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import DescribedStage, Schema
from cellpipes._values import accelerator, pinning
from cellpipes._values.batch import Batch
from cellpipes._values.containers import convert_contents
from cellpipes._values.csr import CSR
from cellpipes._values.moving import move

_WRONG_PROCESS = "would run in a worker of torch's DataLoader, where"


def starts_pinning(resources: Resources) -> bool:
    """Tell whether there is an accelerator to pin for, and make it this thread's."""
    if resources.device_index is not None:
        accelerator.use_index(resources.device_index)
    return resources.device_index is not None


@dataclass(frozen=True, eq=False, repr=False)
class PinStage(DescribedStage):
    handlers: Mapping[type, pinning.Handler]
    # The batches hold only our own types, so no user's `pin_memory` can be met.
    plain_batches: bool

    name = "pin"
    stays_in_trainer = True

    def _handles(self, *kinds: type) -> bool:
        return any(
            issubclass(kind, handled) for kind in kinds for handled in {**pinning.REGISTERED, **self.handlers}
        )

    @property
    def calls_user_code(self) -> bool:
        return not self.plain_batches or self._handles(Batch, CSR, torch.Tensor, list)

    @property
    def pins_every_tensor(self) -> bool:
        return not self._handles(torch.Tensor)

    def schema_after(self, schema: Schema) -> Schema:
        return replace(schema, is_complete=False) if self.handlers else schema

    def device_index(self) -> int | None:
        return accelerator.current_index() if accelerator.can_pin() else None

    def in_torch_worker(self) -> tuple[Stage, ...]:
        if self.handlers:
            raise RuntimeError(
                f".pin(handlers=...) {_WRONG_PROCESS} pinning is lost. Use .loader(workers=...), or give "
                "your types a pin_memory() method and pass pin_memory=True to the DataLoader."
            )
        return ()

    def __call__(self, batch: Any, step: Step, resources: Resources) -> Any:
        if self.calls_user_code or starts_pinning(resources):
            return pinning.pin(batch, self.handlers)
        return batch


@dataclass(frozen=True, eq=False, repr=False)
class MoveStage(DescribedStage):
    device: torch.device

    name = "to"
    stays_in_trainer = True
    leaves_host = True

    def __repr__(self) -> str:
        return f"to({str(self.device)!r})"

    def schema_after(self, schema: Schema) -> Schema:
        return schema

    def in_torch_worker(self) -> tuple[Stage, ...]:
        raise RuntimeError(
            f".to() {_WRONG_PROCESS} CUDA must not start. Use .loader(workers=...), or remove .to() and call "
            "batch.to(device) in the training loop."
        )

    def launcher(self) -> Callable[[Callable[[], Item]], Pending] | None:
        if self.device.type != "cuda":
            return None
        if not torch.cuda.is_available():
            raise RuntimeError(f".{self!r} needs a CUDA GPU, and torch finds none.")
        stream = torch.cuda.Stream(self.device)
        return lambda work: _Copy(stream, work)

    def __call__(self, batch: Any, step: Step, resources: Resources) -> Any:
        # Only CUDA's copies are waited for below; one towards the CPU could be read before it had finished.
        return move(batch, self.device, non_blocking=self.device.type == "cuda")


class _Copy:
    """A batch's copy to the GPU, queued on a side stream while the step before it trains."""

    def __init__(self, stream: torch.cuda.Stream, work: Callable[[], Item]) -> None:
        self._device = stream.device
        # The copy may reuse the memory of earlier batches, even of tensors that `_keep_for` cannot see
        # inside users' types, so it waits for the steps that are already queued.
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            self._item = work()
        self._copied = stream.record_event()

    def result(self) -> Item:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(self._copied)
        _keep_for(consumer, self._item.value)
        return self._item

    def cancel(self) -> bool:
        return False


def _keep_for(stream: torch.cuda.Stream, value: Any) -> Any:
    """Tell the allocator that `stream` uses these tensors, which were made on another."""
    if isinstance(value, CSR):
        _keep_for(stream, (value.indptr, value.indices, value.data))
    elif not isinstance(value, torch.Tensor):
        convert_contents(value, lambda item: _keep_for(stream, item))
    elif value.layout != torch.strided:
        _keep_for(stream, pinning.sparse_parts(value))
    elif value.device == stream.device:
        value.record_stream(stream)
    return value
