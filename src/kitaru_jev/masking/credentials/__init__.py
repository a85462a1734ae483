"""Detect credentials by their format, their context, or the name that they are assigned to."""
