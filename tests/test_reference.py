"""The reference is made of the docstrings, whose examples run as tests of their own."""

import builtins
import doctest
import functools
import importlib
import inspect
import re
import symtable
from pathlib import Path

import pytest

import cellpipes
from cellpipes._hints import MISUSE_HINTS
from tests.examples import EXTRAS, class_continued_by, code_of

PAGES = (Path(__file__).parents[1] / "docs" / "reference").glob("*.md")
REFERENCE = "".join(page.read_text() for page in PAGES)
# Users never call these constructors, so the site shows no signature.
MADE_BY_CELLPIPES = re.findall(r"^\.\. autoclass:: [\w.]+\.(\w+)\(\)$", REFERENCE, re.MULTILINE)


def members(kind):
    for name, member in vars(kind).items():
        is_member = inspect.isfunction(member) or isinstance(
            member, property | functools.cached_property | staticmethod | classmethod
        )
        if is_member and not name.startswith("_"):
            yield f"{kind.__name__}.{name}", getattr(kind, name)


def shown_members(kind):
    """Yield those that we define. A library's hook that we override has no docstring, and is not shown."""
    for base in kind.__mro__:
        if base.__module__.startswith("cellpipes."):
            yield from ((f"{base.__module__}.{name}", each) for name, each in members(base) if each.__doc__)


def public_names(suffix):
    module = importlib.import_module(f"cellpipes{suffix}")
    for name in module.__all__:
        if not inspect.ismodule(thing := getattr(module, name)):
            yield name, thing
            if suffix[1:] in EXTRAS:
                yield from shown_members(thing)
            # The methods of the formats' classes are used together, so each class has the one example.
            elif inspect.isclass(thing) and suffix != ".formats":
                yield from members(thing)
    if not suffix:
        yield "Batches.set_epoch", cellpipes.Batches.set_epoch  # It is inherited.


def undescribed_parameters(name, thing):
    has_no_constructor = inspect.isclass(thing) and thing.__init__ in (object.__init__, dict.__init__)
    if not callable(thing) or has_no_constructor or name in MADE_BY_CELLPIPES:
        return []
    text = inspect.cleandoc(thing.__doc__ or "")
    sections = re.findall(r"^(?:Parameters|Attributes)\n-+\n(.*?)(?=^\w+\n-+\n|\Z)", text, re.M | re.S)
    described = re.findall(r"\w+", " ".join(re.findall(r"^[\w*][^:\n]*", "".join(sections), re.M)))
    return [each for each in inspect.signature(thing).parameters if each not in ("self", *described)]


def undefined_names(code):
    """doctest lends an example its module's names, which a reader who pastes it does not have."""
    scopes, used = [top := symtable.symtable(code, "example", "exec")], set()
    for scope in scopes:
        scopes += scope.get_children()
        used |= {each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()}
    defined = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    return sorted(used - defined - set(dir(builtins)))


def lacks(name, thing):
    examples = doctest.DocTestParser().get_examples(thing.__doc__ or "")
    code = (code_of(kind) if (kind := class_continued_by(name)) else "") + code_of(thing)
    missing = [f"the parameter {each}" for each in undescribed_parameters(name, thing)]
    missing += [f"an import of {each}" for each in undefined_names(code)]
    return missing if any(example.want for example in examples) else [*missing, "an example with a result"]


@pytest.mark.parametrize(
    "suffix", ["", ".regions", ".simulate", ".formats", *(f".{each}" for each in EXTRAS)]
)
def test_each_public_name_has_its_parameters_and_an_example(suffix):
    if suffix[1:] in EXTRAS:
        pytest.importorskip(suffix[1:])
    things = dict(public_names(suffix))
    assert things
    assert {name: missing for name, thing in things.items() if (missing := lacks(name, thing))} == {}


@pytest.mark.parametrize("name", cellpipes.__all__)
def test_the_site_shows_each_public_name(name):
    assert re.search(rf"^\.\. auto\w+:: cellpipes\.{name}(\(\))?$", REFERENCE, re.MULTILINE)


def test_each_method_of_cells_gives_a_hint_on_batches():
    methods = {name.split(".")[1] for name, member in members(cellpipes.Cells) if callable(member)}
    assert methods - set(vars(cellpipes.Batches)) - set(MISUSE_HINTS) == set()
