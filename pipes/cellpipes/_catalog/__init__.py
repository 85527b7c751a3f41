"""Which cell is which row of which matrix: barcodes, features and labels."""
