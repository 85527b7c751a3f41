"""Functions from batch to batch, and which of them run as one."""
