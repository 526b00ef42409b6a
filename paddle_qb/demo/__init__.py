"""The small language model and training loop that `paddle-qb train` runs. Nothing is exported."""
