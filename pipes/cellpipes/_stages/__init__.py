"""`Batches` and its stages."""
