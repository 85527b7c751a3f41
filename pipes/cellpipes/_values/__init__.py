"""What a batch holds, and how it is converted, pinned and moved."""
