"""The compression filters of an HDF5 dataset."""

from __future__ import annotations

from cellpipes._imports import h5py, load_hdf5_filters

# The filters that come with h5py: deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF.
_BUILT_IN = {1, 2, 3, 4, 5, 6, 32000}


def load_filters_of(node: h5py.HLObject) -> None:
    """Import hdf5plugin if h5py may need it to read `node`. Groups and virtual datasets do not show that."""
    if isinstance(node, h5py.Dataset):
        options = node.id.get_create_plist()
        used = {options.get_filter(number)[0] for number in range(options.get_nfilters())}
        if used <= _BUILT_IN and options.get_layout() != h5py.h5d.VIRTUAL:
            return
    load_hdf5_filters()
