"""The examples of the integrations' methods, which continue the example of their class."""

import doctest
import functools
import importlib

EXTRAS = ("lightning", "scvi", "transformers")


def code_of(thing):
    return "".join(example.source for example in doctest.DocTestParser().get_examples(thing.__doc__ or ""))


def class_continued_by(name):
    """Return the class whose example comes before that of this dotted name, if there is one."""
    parts = name.split(".")
    if len(parts) != 5 or parts[1] not in EXTRAS:  # As in cellpipes.scvi._models.SCANVI.predict.
        return None
    module = importlib.import_module(f"cellpipes.{parts[1]}")
    return getattr(module, parts[3] if parts[3] in module.__all__ else "SCVI")


def names_made_by(kind):
    """Run a class's example. A model of scvi-tools is trained once, for all of its methods."""
    return (_run_once if kind.__module__.startswith("cellpipes.scvi") else _run)(kind)


def _run(kind):
    exec(code_of(kind), names := {})
    return names


_run_once = functools.cache(_run)
