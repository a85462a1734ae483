"""Turn stored rows into a `Report`, a `Calibration` or a `Comparison`. Nothing here calls jev or prints."""
