"""Reading the structure of an h5ad without h5py, for lists of many files.

Through h5py, merely finding an h5ad's arrays and attributes takes over 2 ms, and its gene names 20 ms more.
This reads the classic HDF5 layout, which anndata writes, in a tenth of that time. Whatever it does not fully
account for, damage included, it hands to h5py: a file, a node, an attribute or one read.
"""
