"""Which cell is which row of which matrix: barcodes, features and labels."""

from cellpipes._catalog.catalog import Catalog, Column
from cellpipes._catalog.encoding import encode_column
from cellpipes._catalog.opening import open_catalog

__all__ = ["Catalog", "Column", "encode_column", "open_catalog"]
