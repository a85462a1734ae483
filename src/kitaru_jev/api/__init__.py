"""The Python API. The commands parse their options and call these modules."""
