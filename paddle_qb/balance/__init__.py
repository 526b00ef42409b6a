"""Auxiliary-loss-free balancing: choose experts under a bias, and set the bias from the counts."""
