"""`Cells`: choosing rows of a source, and reading them as batches."""
