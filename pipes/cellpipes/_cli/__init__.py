"""The `cellpipes` command."""

from cellpipes._cli.running import main

__all__ = ["main"]
