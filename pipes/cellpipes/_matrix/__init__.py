"""Row numbers to rows, whatever the format."""
