"""`Batches.cache`: a cache of the features that a pipe keeps, and of its sums over those that it drops."""
