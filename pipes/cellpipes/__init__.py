"""Fast, composable PyTorch datapipes for single-cell data."""
