"""The interactive parts of `kitaru-jev label`."""
