"""Run compiled stages on threads and workers. It knows nothing of single-cell data."""
