"""`cellpipes demo`."""
