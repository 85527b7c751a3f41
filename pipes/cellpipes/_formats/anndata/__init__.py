"""AnnData and MuData, as objects and in files."""
