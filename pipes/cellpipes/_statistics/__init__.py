"""Statistics of cells and of features, each from one pass of an engine over the cells."""
