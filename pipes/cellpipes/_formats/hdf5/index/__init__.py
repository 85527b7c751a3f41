"""The chunk index of a remote dataset, read as it is needed. The layouts are in HDF5's specification."""
