import cellpipes  # noqa: F401  (It must come before torchdata, whatever order a script's imports are in.)
