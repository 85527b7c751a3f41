"""What the stages that draw a number for each token or value have in common."""

from dataclasses import dataclass, field

from cellpipes._engine.stage import BatchInfo
from cellpipes._plan.seeds import derive_seed
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import DescribedStage


@dataclass(frozen=True, eq=False, repr=False)
class DrawingStage(DescribedStage, PinningStage):
    # Its place among the pipe's stages of this kind, so that each has its own random numbers.
    ordinal: int = field(kw_only=True)

    def seed(self, info: BatchInfo) -> int:
        return derive_seed(self.name, self.ordinal, *info.key) >> 1  # It must fit an int64.
