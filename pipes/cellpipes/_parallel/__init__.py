"""The teams of `cellpipes.parallel`, which divide the parts of a pass or a cache among processes."""
