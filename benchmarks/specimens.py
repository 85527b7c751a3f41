"""Python objects that hold arrays, which are costly to send between processes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BYTES_EACH = 400_000


@dataclass
class Specimen:
    row: int
    cell_type: int
    values: NDArray[np.float32]


def specimens(n: int) -> list[Specimen]:
    rng = np.random.default_rng(0)
    return [Specimen(row, row * 10 // n, rng.random(BYTES_EACH // 4, np.float32)) for row in range(n)]
