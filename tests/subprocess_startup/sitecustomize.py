"""Runs when a test's Python subprocess starts. Garbage collection would take a quarter of its import time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # skips the collection at interpreter exit
