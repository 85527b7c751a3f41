"""Running pipes on threads, workers and ranks. It knows nothing of single-cell data."""
