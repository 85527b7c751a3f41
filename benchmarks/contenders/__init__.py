"""One module for each loader. Each has `build(work, data, **setting) -> Feed`."""
