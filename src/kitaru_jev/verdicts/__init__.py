"""Convert jev's answers to rows."""
