"""Operations on rows, their fusing into one pass, and the numba, torch and Triton code that runs them."""
