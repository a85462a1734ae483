"""Checks of params and sessions that send no request to jev."""
