"""Per-operation traces: reading them, and replaying them with other durations. NumPy only."""
