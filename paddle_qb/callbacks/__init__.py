"""Trainer hooks. They connect the packages below and compute nothing."""
