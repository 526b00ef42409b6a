"""Detectors: from a table of timings to findings, in NumPy alone."""
