"""Results and params files, and atomic writes."""
