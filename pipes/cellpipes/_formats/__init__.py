"""One file or folder for each format. It implements `dataset.py` and `tables.py`; `detect.py` lists it."""
