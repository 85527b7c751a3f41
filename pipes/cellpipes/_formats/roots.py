"""Holding a container open while its metadata is read."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py

from cellpipes._errors import reading
from cellpipes._formats.container import Container
from cellpipes._formats.hdf5.corruption import HeapGuard
from cellpipes._io.location import Location
from cellpipes._matrix.matrix import Matrix

MATRIX_ATTRIBUTES = ("encoding-type", "shape", "h5sparse_format", "h5sparse_shape")


class _Held(threading.local):
    def __init__(self) -> None:
        # By the container's id.
        self.roots: dict[int, Any] = {}
        # By HDF5's number for an open file: the same file behind a `HeapGuard`.
        self.twins: dict[Any, tuple[h5py.File, HeapGuard]] = {}


_held = _Held()


@contextmanager
def root_of(container: Container) -> Iterator[Any]:
    """Open the root group, or share the one that an enclosing block has opened."""
    if id(container) in _held.roots:
        yield _held.roots[id(container)]
        return
    with ExitStack() as stack:
        root = _held.roots[id(container)] = stack.enter_context(container.root())
        stack.callback(_held.roots.pop, id(container))
        if isinstance(root, h5py.Group) and root.id.fileno not in _held.twins:
            # A second handle, since one that reads through a stream cannot follow links to other files.
            stream = HeapGuard(stack.enter_context(Location(container.name).file().open()), container.name)
            _held.twins[root.id.fileno] = stack.enter_context(h5py.File(stream, "r")), stream
            stack.callback(_held.twins.pop, root.id.fileno)
        yield root


def guarded(node: Any) -> Any:
    """Give the node in a form from which strings are safe to read. Call it within `root_of`."""
    if not isinstance(node, h5py.HLObject) or node.id.fileno not in _held.twins:
        return node
    twin, guard = _held.twins[node.id.fileno]
    if isinstance(node, h5py.Dataset):
        _check_type(node.id.get_type(), node.name)
        guard.check_lengths(node)
    return twin[node.name]


def attribute(node: Any, name: str) -> Any:
    """Read an attribute, or give None if there is none. Call it within `root_of`."""
    if name not in node.attrs:
        return None
    if isinstance(node, h5py.HLObject):
        _check_type(node.attrs.get_id(name).get_type(), f"The attribute {name!r} of {node.name}")
        if held := _held.twins.get(node.id.fileno):
            node = held[0][node.name]
    value = node.attrs[name]
    return None if isinstance(value, h5py.Empty) else value


def _check_type(stored: Any, what: str) -> None:
    # One wrong bit turns a string type into a sequence of no known kind, which crashes the library.
    # `detect_class` would take the strings inside a compound for sequences too.
    kind = stored.get_class()
    if kind == h5py.h5t.COMPOUND:
        for number in range(stored.get_nmembers()):
            _check_type(stored.get_member_type(number), what)
    elif kind == h5py.h5t.ARRAY:
        _check_type(stored.get_super(), what)
    elif kind == h5py.h5t.VLEN:
        raise ValueError(f"{what} holds sequences in place of text or numbers.")


def open_matrix(container: Container, path: str, *, tenx: bool = False) -> Matrix:
    """Open a matrix, once the strings that say what it is have proved readable."""
    with root_of(container) as root, reading(f"{container.name}:{path}"):
        node = root[path]
        for name in MATRIX_ATTRIBUTES:
            attribute(node, name)
        return container.matrix(path, tenx=tenx, root=root)
