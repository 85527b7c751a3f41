"""The array types that every package uses."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = NDArray[np.int64]
# Like `np.empty(shape, dtype)`. A loader passes one that reuses its buffers.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
Bytes: TypeAlias = NDArray[np.uint8]
Numbers: TypeAlias = NDArray[np.int64]
