"""Selecting and reading sessions from files or a Kitaru server."""
