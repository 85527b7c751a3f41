"""Convert what containers hold, keeping their types."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

Convert: TypeAlias = Callable[[Any], Any]


class Attached(list[Any]):
    """The objects that `.attach` adds, which later stages leave alone."""


def convert_contents(value: Any, convert: Convert) -> Any:
    """Apply `convert` one level down. If that changes nothing, or `value` is no container, return `value`."""
    if isinstance(value, Attached):
        return value
    if isinstance(value, Mapping):
        return _convert_mapping(value, convert)
    if isinstance(value, list | tuple | deque | UserList):
        return _convert_sequence(value, convert)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _convert_dataclass(value, convert)
    return value


def with_items(mapping: Mapping[Any, Any], changes: dict[Any, Any]) -> Any:
    """Return a mapping of the same type and attributes with these items set."""
    if not isinstance(mapping, MutableMapping):
        return type(mapping)({**mapping, **changes})  # type: ignore[call-arg]
    result = copy.copy(mapping)
    if not isinstance(mapping, dict):
        # A hand-written mapping keeps its items in an attribute, which a shallow copy shares.
        for name, held in list(getattr(result, "__dict__", {}).items()):
            if isinstance(held, MutableMapping):
                vars(result)[name] = copy.copy(held)
    elif getattr(mapping, "__dict__", None) is mapping:
        result.__dict__ = result  # type: ignore[assignment]
    for key, item in changes.items():
        result[key] = item
    return result


def _convert_mapping(mapping: Mapping[Any, Any], convert: Convert) -> Any:
    changes = {key: new for key, old in mapping.items() if (new := convert(old)) is not old}
    return with_items(mapping, changes) if changes else mapping


def _convert_sequence(sequence: Any, convert: Convert) -> Any:
    items = [convert(item) for item in sequence]
    if all(new is old for new, old in zip(items, sequence, strict=True)):
        return sequence
    if isinstance(sequence, tuple):
        kind: Any = type(sequence)
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    result = copy.copy(sequence)
    for place, item in enumerate(items):
        result[place] = item
    return result


def _convert_dataclass(record: Any, convert: Convert) -> Any:
    result = record
    for field in dataclasses.fields(record):
        old = getattr(record, field.name, None)
        if (new := convert(old)) is not old:
            result = copy.copy(record) if result is record else result
            object.__setattr__(result, field.name, new)  # Frozen ones too, and with no second __post_init__.
    return result
