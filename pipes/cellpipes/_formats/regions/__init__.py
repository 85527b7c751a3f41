"""Genomic regions: their table, the files that hold them, and their overlaps."""
