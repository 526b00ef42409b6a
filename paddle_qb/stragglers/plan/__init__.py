"""Predicts what each remedy would save, on one model of a pipelined step. NumPy only."""
