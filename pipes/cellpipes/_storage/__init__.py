"""Row numbers in, rows out: one reader per encoding."""
