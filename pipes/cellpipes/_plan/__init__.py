"""Which rows make each batch: pure numpy, with no file and no torch."""
