"""How anndata keeps a mapping or a table in a group."""

from cellpipes._errors import reading
from cellpipes._formats.anndata.stored_names import AnnDataTable
from cellpipes._formats.columns import read_column
from cellpipes._formats.container import Container
from cellpipes._formats.nodes import (
    Group,
    Node,
    integer_attribute,
    is_group,
    text_attribute,
    text_list_attribute,
)
from cellpipes._formats.stored_tables import RecordTable
from cellpipes._formats.tables import Table

# By encoding: the attribute or else the array that lists the keys, and how the members' names begin.
NUMBERED_LAYOUTS: dict[tuple[str | None, str | None], tuple[str, str, str]] = {
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
}


def is_table(node: Node) -> bool:
    if not is_group(node):
        return bool(node.dtype.names)
    return "_index" in node.attrs or text_attribute(node, "encoding-type") == "dataframe"


def numbered_members(group: Group, name: str) -> list[tuple[str, str]] | None:
    """Return pairs of key and member if the members are numbered, as anndata 0.14 can write them."""
    spec = text_attribute(group, "encoding-type"), text_attribute(group, "encoding-version")
    if spec not in NUMBERED_LAYOUTS:
        return None
    attribute, array, stem = NUMBERED_LAYOUTS[spec]
    keys = text_list_attribute(group, attribute)
    return [
        (key, f"{stem}_{i}")
        for i, key in enumerate(read_column(group[array], name) if keys is None else keys)
    ]


def members_of(node: Node | None, name: str) -> dict[str, str]:
    """Return the member of a group, or the field of a compound array, that holds each key of a mapping."""
    if node is None:
        return {}
    if not is_group(node):
        return {field: field for field in node.dtype.names or ()}
    numbered = numbered_members(node, name)
    return {key: key for key in sorted(node)} if numbered is None else dict(numbered)


def open_table(container: Container, path: str) -> Table:
    """Open an AnnData table of any age."""
    name = f"{container.name}:{path}"
    with container.root() as root, reading(name):
        node = root[path]
        if not is_group(node):
            if not node.dtype.names:
                raise ValueError(f"{name} is not a table.")
            return RecordTable(container, path, node)
        if (numbered := numbered_members(node, name)) is not None:
            has_index = "df:index" in node.attrs
            label, member = numbered.pop(integer_attribute(node, "df:index")) if has_index else ("", None)
            return AnnDataTable(container, path, member, dict(numbered), label or None)
        index = text_attribute(node, "_index") or ("index" if "index" in node else "_index")
        if index not in node:
            raise ValueError(f"{name} has lost its index, {index!r}. The file is damaged.")
        columns = text_list_attribute(node, "column-order")
        if columns is None:
            columns = sorted(set(node) - {index, "__categories"})
        members = {column: column for column in columns if column}
        return AnnDataTable(container, path, index, members, None if index == "_index" else index)
