"""From a catalog and an epoch's plan to read requests."""
