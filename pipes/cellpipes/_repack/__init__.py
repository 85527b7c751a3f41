"""Write any sources as one uncompressed h5ad or h5mu."""
