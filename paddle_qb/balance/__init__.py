"""Auxiliary-loss-free balancing: choosing experts under a bias, and setting it from the counts."""
