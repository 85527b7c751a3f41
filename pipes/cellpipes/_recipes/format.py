"""The stored form of a recipe, and the check of one that was loaded.

Tables have an entry for each column of their matrix, so `features` alone goes by name. Numbers that JSON
lacks are the strings "nan", "inf" and "-inf". A change of meaning needs a new `FORMAT_VERSION`.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from cellpipes._imports import pd
from cellpipes._rowpass.instructions import KINDS
from cellpipes._types import Array

FORMAT_VERSION = 1

# Converts a stored value, or raises one of `_UNREADABLE`.
Read: TypeAlias = Callable[[Any], Any]
_UNREADABLE = (TypeError, ValueError, OverflowError)
_NOT_FINITE = ("nan", "inf", "-inf")


class Recipe(NamedTuple):
    # For each matrix of the source: its features' names, or their number if they have none.
    features: dict[str, pd.Index | int]
    # For each coded column: the label of each code.
    labels: dict[str, pd.Index]
    numeric_columns: list[str]
    # Each stage's name and arguments.
    stages: list[tuple[str, dict[str, Any]]]
    # The columns that some of the cells did not measure, for each matrix that has any. Left out if empty.
    unmeasured: dict[str, Array]

    def as_json(self) -> dict[str, Any]:
        stages = [{"stage": name, **arguments} for name, arguments in self.stages]
        parts = {"format_version": FORMAT_VERSION, **self._asdict(), "stages": stages}
        if not self.unmeasured:
            del parts["unmeasured"]
        return dict(_plain(parts))


def plain_names(names: pd.Index) -> pd.Index:
    """Return labels or feature names as a recipe holds them. Intervals, dates and the like become text."""
    listed = names.tolist()
    if all(
        isinstance(name, str | int) or (isinstance(name, float) and math.isfinite(name)) for name in listed
    ):
        return pd.Index(listed)
    return pd.Index([str(name) for name in listed])


def _plain(value: Any) -> Any:
    if isinstance(value, pd.Index):
        return plain_names(value).tolist()
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if is_plain else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _of_type(*kinds: type) -> Read:
    def read(value: object) -> object:
        if type(value) not in kinds:
            raise TypeError
        return value

    return read


def _optional(read: Read) -> Read:
    return lambda value: None if value is None else read(value)


def _list_of(read: Read, convert: Read = list) -> Read:
    return lambda values: convert([read(each) for each in _of_type(list)(values)])


def _dict_of(read: Read) -> Read:
    return lambda values: {_TEXT(key): read(each) for key, each in _of_type(dict)(values).items()}


def _number(value: Any) -> float:
    return float(value if value in _NOT_FINITE else _NUMBER(value))


def _dtype(name: object) -> torch.dtype:
    return _DTYPE(vars(torch).get(_TEXT(name)))  # type: ignore[no-any-return]


def _labels(values: object) -> pd.Index:
    if (labels := _NAMES(values)).has_duplicates or labels.hasnans:
        raise ValueError
    return labels


def _integers(values: list[int]) -> Array:
    return np.array(values, np.int64)


_TEXT, _INTEGER, _FLAG = _of_type(str), _of_type(int), _of_type(bool)
_NUMBER, _DTYPE = _of_type(int, float), _of_type(torch.dtype)
_NAMES = _list_of(_of_type(str, int, float, bool), lambda names: pd.Index(names))
_TABLE, _INTEGERS = _list_of(_number, np.array), _list_of(_INTEGER, _integers)
_KEYS = {"key": _TEXT, "out": _TEXT}

# Each stage that can be saved, and how to read each of its arguments.
ARGUMENTS: dict[str, dict[str, Read]] = {
    **{kind.word: _KEYS for kind in KINDS if kind.role == "elementwise"},
    "normalize": _KEYS | {"target_sum": _number, "totals": _optional(_TEXT)},
    "scale": _KEYS | {"mean": _TABLE, "var": _TABLE, "max_value": _optional(_number)},
    "tfidf": _KEYS | {"mean": _TABLE, "method": _TEXT},
    "clr": _KEYS | {"mean": _optional(_TABLE)},
    "select": _KEYS | {"columns": _INTEGERS, "names": _optional(_NAMES)},
    "project": _KEYS | {"loadings": _list_of(_TABLE, np.stack), "mean": _TABLE, "names": _NAMES},
    "downsample": _KEYS | {"share": _optional(_number), "depth": _optional(_number)},
    "bin": _KEYS | {"bins": _INTEGER},
    "tokenize": {
        "key": _TEXT,
        "length": _INTEGER,
        "scale": _optional(_TABLE),
        "pad": _INTEGER,
        "vocabulary": _optional(_INTEGERS),
        "cls": _optional(_INTEGER),
        "eos": _optional(_INTEGER),
        "order": _TEXT,
        "values": _FLAG,
        "pad_value": _number,
        "trim": _of_type(bool, int),
    },
    "mask_tokens": {
        "key": _TEXT,
        "share": _number,
        "token": lambda token: token if type(token) is int else _number(token),
        "values": _FLAG,
        "keep": _number,
        "randomize": _number,
    },
    "densify": {"keys": _list_of(_TEXT), "dtype": _dtype},
}
_PARTS: dict[str, Read] = {
    "format_version": _INTEGER,
    "features": _dict_of(lambda features: features if type(features) is int else _NAMES(features)),
    "labels": _dict_of(_labels),
    "numeric_columns": _list_of(_TEXT),
    "stages": _list_of(_of_type(dict)),
    "unmeasured": _dict_of(_INTEGERS),
}


def malformed(problem: str) -> ValueError:
    return ValueError(f"The recipe is malformed: {problem}. Save it again, from pipe.recipe().")


def read_recipe(stored: object) -> Recipe:
    if not isinstance(stored, Mapping):
        raise TypeError(
            f".apply() takes the dict that .recipe() returned, not a {type(stored).__name__}. Load a saved "
            "one with json.loads(Path(file).read_text())."
        )
    version = stored.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"The recipe is from a newer cellpipes: it has format_version {version}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade cellpipes."
        )
    parts = _read_entries({"unmeasured": {}, **stored}, _PARTS, "it")
    if parts.pop("format_version") < 1:
        raise malformed(f"there is no format_version {version}")
    parts["stages"] = [_read_stage(each, number) for number, each in enumerate(parts["stages"], 1)]
    return Recipe(**parts)


def _read_stage(stored: dict[str, Any], number: int) -> tuple[str, dict[str, Any]]:
    arguments = dict(stored)
    if not isinstance(name := arguments.pop("stage", None), str) or name not in ARGUMENTS:
        raise ValueError(
            f"Stage {number} of the recipe is {reprlib.repr(name)}, which this release does not know. The "
            "recipe is malformed, or from a newer cellpipes."
        )
    return name, _read_entries(arguments, ARGUMENTS[name], f"stage {number}, {name},")


def _read_entries(stored: Mapping[Any, Any], readers: Mapping[str, Read], owner: str) -> dict[str, Any]:
    if lacking := [name for name in readers if name not in stored]:
        raise malformed(f"{owner} lacks {lacking}")
    if unknown := [name for name in stored if name not in readers]:
        raise malformed(f"{owner} has the unknown entries {reprlib.repr(unknown)}")
    entries = {}
    for name, read in readers.items():
        try:
            entries[name] = read(stored[name])
        except _UNREADABLE:
            raise malformed(f"{owner} has {reprlib.repr(stored[name])} as its {name!r}") from None
    return entries
