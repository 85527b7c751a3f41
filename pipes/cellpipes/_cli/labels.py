"""Guessing which obs column a user would look at first."""

import re
from collections.abc import Mapping

# From the most telling name to the least.
_HINTS = (r"cell.?type", r"annot|label|class", r"leiden|louvain|cluster|ident", r"tissue|condition")
# A column with more is likelier to hold ids than labels.
_MOST_CLASSES = 500


def best_label(classes: Mapping[str, int]) -> str | None:
    """Choose among columns, given each one's number of classes."""

    def rank(name: str) -> tuple[int, bool, bool]:
        hint = next((i for i, each in enumerate(_HINTS) if re.search(each, name, re.IGNORECASE)), len(_HINTS))
        return hint, name.endswith("_id"), classes[name] == 2

    return min((name for name, n in classes.items() if 2 <= n <= _MOST_CLASSES), key=rank, default=None)
