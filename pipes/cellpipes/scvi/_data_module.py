"""The data module of a training run, whose batches are made on the Trainer's device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cellpipes import Cells, lightning
from cellpipes.scvi._inputs import ModelInputs, PipeFor

FEWEST_IN_A_BATCH = 3  # Batch normalisation needs several cells.


@dataclass(frozen=True)
class Part:
    """The encoded cells to train on, which have an `order`, or those to validate on."""

    cells: Cells
    inputs: ModelInputs
    keys: Mapping[str, str]
    batch_size: int
    order: Callable[[Cells], Cells] | None = None

    def pipe(self) -> PipeFor:
        if self.order is None:
            return self.inputs.pipe(self.cells.batch(self.batch_size), self.keys)
        fewest = min(FEWEST_IN_A_BATCH, (self.batch_size + 1) // 2)
        return self.inputs.pipe(self.order(self.cells).batch(self.batch_size, min_size=fewest), self.keys)


class DataModule(lightning.DataModule):
    """It keeps its base's name, under which Lightning's checkpoints hold the position."""

    def __init__(self, training: Part, validation: Part | None, workers: int) -> None:
        self._train_on = training.pipe()
        self._validate_on = None if validation is None else validation.pipe()
        super().__init__(self._train_on(None), self._validate_on and self._validate_on(None), workers=workers)
        # scvi-tools scales some losses by these.
        self.n_train, self.n_val = len(training.cells), 0 if validation is None else len(validation.cells)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        device = self.trainer.strategy.root_device
        self.train, self.val = self._train_on(device), self._validate_on and self._validate_on(device)
