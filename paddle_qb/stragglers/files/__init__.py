"""Timings on disk: our run log, CSV tables, console logs and profiler traces."""
