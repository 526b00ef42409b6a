"""The checks of `paddle-qb doctor`: of an installation, a launch or an adapter."""
