"""The one way in which CPU kernels are compiled."""

import functools
import gc
import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import event
from numba.core.caching import IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without reference counts, loops over short rows run faster and compile sooner. They cannot allocate.
LOOP_OPTIONS = {**_OPTIONS, "_nrt": False}
_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from cellpipes\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)


@functools.cache
def _source_digest(path: Path) -> str:
    """Return a digest of a module and of all those of ours that it imports.

    numba notices a change only in a kernel's own file, and not in the kernels and constants that it takes in.
    """
    source, imported = path.read_text(encoding="utf-8"), []
    for module, names in _IMPORT.findall(source):
        home = _PACKAGE.joinpath(*module.split("."))
        imported += [home.with_suffix(".py"), *(home / f"{name}.py" for name in re.findall(r"\w+", names))]
    digests = [_source_digest(each) for each in imported if each.is_file()]
    return hashlib.sha256("".join([source, *digests]).encode()).hexdigest()


class _CacheFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Names each file of machine code after its signature and its source.

    numba takes the next free number, with no lock. Two workers or ranks that compile at once can take the
    same one, and a later run then reads integers with the code for floats. Nor may two versions of the source
    share a name: if the one's process is killed before it writes its index, the other's index has its code.
    """

    def save(self, key: tuple[object, ...], data: object) -> None:
        digest = hashlib.sha256(repr((key, self._source_stamp)).encode()).digest()
        name = self._data_name(int.from_bytes(digest[:8]))
        self._save_data(name, data)
        self._save_index({**self._load_index(), key: name})


class _CodeToLink(JITCodeLibrary):  # type: ignore[misc]
    """A function that is optimised and turned into machine code only as a part of its callers.

    numba does both for the function alone, and again for each caller above it.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _InnerCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., object]) -> object:
        self.state.library = _CodeToLink(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


def _cached(function: F, options: dict[str, Any]) -> F:
    try:
        dispatcher = numba.njit(function, cache=True, **options)
    except RuntimeError:  # A read-only installation with no writable cache folder.
        return cast(F, numba.njit(function, **options))
    if not numba.config.DISABLE_JIT:
        files = dispatcher._cache._cache_file
        files.__class__, files._source_stamp = (
            _CacheFiles,
            _source_digest(Path(function.__code__.co_filename)),
        )
    return cast(F, dispatcher)


def kernel(function: F) -> F:
    """Compile `function` on first use, without the GIL, and keep the machine code on disk."""
    return _cached(function, _OPTIONS)


def loop(function: F) -> F:
    """Do as `kernel`, for a function that allocates no array."""
    return _cached(function, LOOP_OPTIONS)


def inner_loop(function: F, **options: Any) -> F:
    """Do as `loop`, for a function that only other kernels call. Python cannot."""
    inner = {"no_cpython_wrapper": True, "pipeline_class": _InnerCompiler}
    dispatcher: Any = _cached(function, {**LOOP_OPTIONS, **inner, **options})
    if not numba.config.DISABLE_JIT:
        # numba would compile it again for each constant argument, and for a counter's first value.
        for_types = dispatcher.get_call_template
        dispatcher.get_call_template = lambda taken, named: for_types([*map(types.unliteral, taken)], named)
    return cast(F, dispatcher)


def c_function(function: Callable[..., object]) -> Callable[..., int]:
    """Return a function that gives the address of `function` in this process, for `native.call`.

    It takes the type of each argument: `int`, or a numpy type for a pointer to such values.
    """
    dispatcher: Any = _cached(
        function, {**LOOP_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": False}
    )

    @functools.cache
    def address_for(*kinds: Any) -> int:
        taken = [types.int64 if kind is int else types.CPointer(numba.from_dtype(kind)) for kind in kinds]
        compiled = dispatcher.get_compile_result(types.int64(*taken))
        with global_compiler_lock:
            return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))

    return address_for


class _WhileCompiling(event.Listener):  # type: ignore[misc]
    """Explains the wait, once, and pauses the garbage collector, which would take a tenth of it.

    numba sends this event only for code that its disk cache lacks, and from one thread at a time.
    """

    has_spoken = False
    paused_for: object = None

    def on_start(self, started: Any) -> None:
        dispatcher = started.data["dispatcher"]
        if not (getattr(dispatcher.py_func, "__module__", None) or "").startswith("cellpipes."):
            return
        if gc.isenabled():
            gc.disable()
            self.paused_for = started.data
        # A `c_function` takes too short a time to notice.
        is_long = not dispatcher.targetoptions.get("no_cpython_wrapper")
        if is_long and not self.has_spoken and sys.stderr is not None:
            self.has_spoken = True
            print(
                "cellpipes: compiling kernels for this kind of data. That takes some seconds, and later runs "
                "reuse them.",
                file=sys.stderr,
            )

    def on_end(self, ended: Any) -> None:
        if ended.data is self.paused_for:
            self.paused_for = None
            gc.enable()


event.register("numba:compile", _WhileCompiling())
