"""HDF5 files and zarr stores: nested groups and arrays, in which formats keep matrices and tables."""
