"""Timings on disk: the run log, and CSV as people save it."""
