"""Probes: what each rank measures while it trains."""
