"""Choosing and labelling cells by their obs, and putting results back beside it."""
