"""Statistics of cells and features, each from one pass over the cells, and the stages that use them."""
