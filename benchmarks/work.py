"""The words that a race between loaders is described in."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Setting = Mapping[str, Any]
# `recipes.py` defines "prepared" and "tokens".
Output = Literal["dense", "sparse", "prepared", "tokens", "objects"]


@dataclass(frozen=True)
class Work:
    """What to deliver: shuffled batches of float32 torch tensors, with ``cell_type`` and ``row``."""

    dataset: str
    in_memory: bool = False
    output: Output = "dense"
    batch_size: int = 256
    block: int | Literal["auto"] = 1
    # Where cellpipes caches the rows. A folder is built before any timing, and memory as it opens the data.
    # "narrow" is `Batches.cache()`, in memory too.
    cache: Literal["memory", "folder", "narrow"] | None = None


@dataclass(frozen=True)
class Contender:
    """A loader, named by its module in ``contenders``, with the settings from which its fastest is chosen."""

    label: str
    module: str
    work: Work
    settings: tuple[Setting, ...] = ({},)


@dataclass(frozen=True)
class Case:
    """Contenders that are timed in turn."""

    name: str
    title: str
    contenders: tuple[Contender, ...]
    repeats: int = 5
    cold: bool = False
    note: str = ""


@dataclass(frozen=True)
class Feed:
    """A loader that is ready to run.

    ``cycle`` is a number of cells after each multiple of which the loader has delivered all that it has
    read, so that the clock may stop there. With None, only whole epochs are timed.
    """

    batches: Iterable[Any]
    cycle: int | None = None
    finish: Callable[[Any], Mapping[str, Any]] = lambda batch: batch
    close: Callable[[], None] = lambda: None
    drops_cells: bool = False
    # It starts on the next epoch as one ends, so no pause may come before a timed epoch.
    starts_early: bool = False
