"""What `paddle-qb doctor` finds out about an installation and a launch, as lines of text."""
