"""loom files, versions 2 and 3."""
