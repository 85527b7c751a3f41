"""Carry an error out of a worker, with its type, message, notes and traceback."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from cellpipes._runtime import pickling


class WorkerTracebackError(Exception):
    """The traceback of an error in a worker, shown as that error's cause."""


class WorkerError(NamedTuple):
    """An error on its way out of a worker."""

    # Pickles of it, the most complete first.
    forms: list[bytes]
    message: str
    summary: str
    traceback: str

    def rebuild(self, worker: int) -> BaseException:
        error = self._unpickle()
        error.__cause__ = WorkerTracebackError(f"in worker {worker}\n{self.traceback}")
        return error

    def _unpickle(self) -> BaseException:
        reworded = []
        for form in self.forms:
            with contextlib.suppress(Exception):
                error: BaseException = pickle.loads(form)
                if str(error) == self.message:
                    return error
                reworded.append(error)  # Its message may hold an address.
        return reworded[0] if reworded else RuntimeError(self.summary)


class _Uninitialised(NamedTuple):
    """Unpickles as an error whose `__init__` is skipped: many take other arguments than they store."""

    kind: type[BaseException]
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, tuple(self)


def _assemble(
    kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error


def describe(error: Exception, parent_class_ids: dict[type, int] | None) -> WorkerError:
    message, forms = "", []
    with contextlib.suppress(Exception):
        message = str(error)
    notes = {"__notes__": getattr(error, "__notes__", [])}
    for form in (
        error,
        _Uninitialised(type(error), error.args, vars(error)),
        _Uninitialised(type(error), error.args, notes),
        _Uninitialised(type(error), (message,), notes),
    ):
        with contextlib.suppress(Exception):
            forms.append(pickling.dumps(form, parent_class_ids))
    summary = "".join(traceback.format_exception_only(error)).strip()
    return WorkerError(forms, message, summary, "".join(traceback.format_exception(error)))
