"""Parquet files with a list of features and a list of values for each cell, on the public protocol alone."""
