"""Matrix Market folders."""
