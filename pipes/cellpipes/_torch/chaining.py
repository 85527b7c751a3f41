"""The stages of torch and torchdata as methods of our pipes, whose results keep our stages."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from cellpipes._hints import MISUSE_HINTS
from cellpipes._torch import datapipes
from cellpipes._torch.dataloader2 import HAS_DATALOADER2
from cellpipes._torch.datapipes import DFIterDataPipe, IterDataPipe
from cellpipes._torch.nodes import SourceNode, StageNode, flatten, require_like_sources

# Far above what hides any delay. An endless pipe fills the whole buffer.
_MOST_PREFETCHED = 100_000
# The third-party stages that the manual shows, which completion offers beside ours.
_USUAL_STAGES = ("concat", "cycle", "filter", "header", "mux")


class ChainingNode(StageNode):
    """Has each registered stage as a method."""

    def _wrap(self, pipe: IterDataPipe[Any]) -> "ChainingNode":
        """Give a third-party stage's datapipe our stages."""
        raise NotImplementedError

    def __dir__(self) -> list[str]:
        """Leave out torch's own machinery, and the hundred stages that torchdata registers."""
        inherited = {name for name in dir(StageNode) if not name.startswith("_")} - {"set_epoch"}
        usual = IterDataPipe.functions.keys() & _USUAL_STAGES
        return sorted({*object.__dir__(self)} - inherited | usual)

    def _chain(self, name: str) -> Callable[..., Any]:
        """Return the method that torch or torchdata has registered, with its datapipes wrapped."""
        function = super().__getattr__(name)

        @functools.wraps(function, assigned=("__doc__",))
        def chained(*arguments: Any, **options: Any) -> Any:
            made = function(*arguments, **options)
            if name == "prefetch" and made.buffer_size > _MOST_PREFETCHED:
                raise ValueError(
                    f".prefetch() holds its items in memory, so it takes at most {_MOST_PREFETCHED:,}, not "
                    f"{made.buffer_size:,}. cellpipes' own stages read ahead without it."
                )
            return self._wrap_all(made)

        return chained

    def _wrap_all(self, made: object) -> object:
        if isinstance(made, list):  # From `fork`, `demux` and their like.
            return [self._wrap_all(each) for each in made]
        is_plain = isinstance(made, IterDataPipe) and not isinstance(made, ChainingNode | DFIterDataPipe)
        if not is_plain:
            return made
        require_like_sources(pipe := cast("IterDataPipe[Any]", made))
        return self._wrap(pipe)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):
                return object.__getattribute__(self, name)  # Raises the property's own error again.
            # After a third-party source or stage, `.shuffle()` and `.batch()` are torch's, and make sense.
            if name in MISUSE_HINTS and (name == "pin_memory" or isinstance(flatten(self)[0], SourceNode)):

                def refuse(*arguments: Any, **options: Any) -> NoReturn:
                    raise TypeError(f".{name}() {MISUSE_HINTS[name].format(name=name)}")

                return refuse
            if name in ("header", "cycle", "repeat", "prefetch") and not HAS_DATALOADER2:
                raise AttributeError(f".{name}() is one of torchdata's datapipes, which ended with its 0.9.")
            return self._chain(name)


class ForwardingNode(ChainingNode):
    """Stands for the third-party datapipe before it, and has all that this has."""

    def _iterate(self) -> Iterator[Any]:
        return iter(self._upstream) if self._stage.value is None else super()._iterate()

    def __bool__(self) -> bool:
        return bool(self._upstream) if self._stage.value is None else True

    def set_seed(self, seed: int) -> Self:
        """Seed the third-party stage, if it is random."""
        super().set_seed(seed)
        if self._stage.value is None and datapipes.is_random(self._upstream):
            self._upstream.set_seed(seed)
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in IterDataPipe.functions:
                return self._chain(name)
            if name.startswith("_") or not hasattr(self._upstream, name):
                return super().__getattr__(name)
            if name == "apply_sharding":  # With a bound method, torch would shard the filter twice.
                return functools.partial(self._upstream.apply_sharding)
            return getattr(self._upstream, name)
