"""TileDB-SOMA experiments, through tiledbsoma."""
