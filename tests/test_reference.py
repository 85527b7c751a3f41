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

PAGES = (Path(__file__).parents[1] / "docs" / "reference").glob("*.md")
REFERENCE = "".join(page.read_text() for page in PAGES)
# Users never call these constructors, so the site shows no signature.
MADE_BY_CELLPIPES = re.findall(r"^\.\. autoclass:: [\w.]+\.(\w+)\(\)$", REFERENCE, re.MULTILINE)
EXTRAS = [".lightning", ".transformers", ".scvi"]
# Their methods are used together, in a subclass or by another library, so the class has the one example.
SHOWN_AS_A_WHOLE = [".formats", *EXTRAS]


def members(kind):
    for name, member in vars(kind).items():
        is_member = inspect.isfunction(member) or isinstance(
            member, property | functools.cached_property | staticmethod | classmethod
        )
        if is_member and not name.startswith("_"):
            yield f"{kind.__name__}.{name}", getattr(kind, name)


def public_names(suffix):
    module = importlib.import_module(f"cellpipes{suffix}")
    for name in module.__all__:
        if not inspect.ismodule(thing := getattr(module, name)):
            yield name, thing
            if inspect.isclass(thing) and suffix not in SHOWN_AS_A_WHOLE:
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
    missing = [f"the parameter {each}" for each in undescribed_parameters(name, thing)]
    missing += [f"an import of {each}" for each in undefined_names("".join(e.source for e in examples))]
    return missing if any(example.want for example in examples) else [*missing, "an example with a result"]


@pytest.mark.parametrize("suffix", ["", ".regions", ".simulate", *SHOWN_AS_A_WHOLE])
def test_each_public_name_has_its_parameters_and_an_example(suffix):
    if suffix in EXTRAS:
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
