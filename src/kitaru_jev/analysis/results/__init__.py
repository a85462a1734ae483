"""Stored rows, loaded and grouped by question."""
