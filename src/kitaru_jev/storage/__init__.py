"""Kitaru's API, and the sessions, results, labels and params files."""
