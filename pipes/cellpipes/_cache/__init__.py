"""`Cells.cache`: rows that are read once and kept packed, in memory, in a folder or on a device."""
