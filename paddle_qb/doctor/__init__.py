"""What `paddle-qb doctor` finds out about an installation, a launch or an adapter."""
