"""Access to Kitaru's API."""
