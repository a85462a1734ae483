"""Parsers that convert a trace file format to Kitaru sessions."""
