"""Tables in and results out: `Cells.join` and `Cells.to_anndata`."""
