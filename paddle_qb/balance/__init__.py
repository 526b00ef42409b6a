"""Choosing experts under a bias, and setting that bias from the counts."""
