"""Reading the structure of an h5ad without h5py, for lists of many files.

Even through its low-level API, h5py takes over 10 ms for a file's 36,601 gene names, as it allocates each.
This reads the classic HDF5 layout, which anndata writes, and gets their bytes in about 1 ms. Whatever it does
not fully account for, damage included, it hands to h5py: a file, a node, an attribute or one read.
"""
