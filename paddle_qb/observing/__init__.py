"""`paddle-qb observe`: the loads of a stored model on a text, in whichever library can run it."""
