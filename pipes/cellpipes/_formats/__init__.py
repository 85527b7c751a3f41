"""One file or folder for each format. It gives what `contract.py` describes, and `registry.py` lists it."""
