"""What a batch holds, and how it is allocated, checked, pinned and moved."""
