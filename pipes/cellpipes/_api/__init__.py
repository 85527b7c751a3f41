"""`open`, `Cells`, `Batches` and `Loader`: check users' arguments, and describe a pipe."""
