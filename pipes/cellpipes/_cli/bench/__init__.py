"""`cellpipes bench`."""
