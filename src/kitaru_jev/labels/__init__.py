"""Reference labels: their model, parsing, CSV storage, splits and sampling order."""
