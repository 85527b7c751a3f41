"""The one writer of h5ad, h5mu and zarr, and a pipe's results as such a file or as an AnnData."""
