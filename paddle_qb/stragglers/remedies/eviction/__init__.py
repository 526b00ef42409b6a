"""Ends a job that a bad machine slows, corrupts or hangs, and names the hosts to leave out."""
