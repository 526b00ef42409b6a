"""Every use of Paddle's private parts, so that a new release of Paddle is checked in one place."""
