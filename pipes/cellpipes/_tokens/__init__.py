"""`tokenize`, `bin` and `mask_tokens`: cells as sequences of tokens."""
