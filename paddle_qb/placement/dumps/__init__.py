"""The loads that servers and rollouts record, and those that people keep as arrays."""
