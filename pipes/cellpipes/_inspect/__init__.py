"""Describe a file without reading its matrices."""
