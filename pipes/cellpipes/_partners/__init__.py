"""`pair` and `neighbors`: other cells that are read with each batch."""
