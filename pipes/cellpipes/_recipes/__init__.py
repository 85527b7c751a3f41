"""`Batches.recipe` and `Batches.apply`: a pipe's stages and all that they have fitted, as plain JSON."""
