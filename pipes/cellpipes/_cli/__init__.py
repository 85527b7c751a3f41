"""The `cellpipes` command."""

from cellpipes._cli.commands import main

__all__ = ["main"]
