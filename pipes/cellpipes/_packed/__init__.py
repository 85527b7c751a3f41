"""The packed row: its codec, and its decoders in numba, torch and Triton."""
