"""A run's copy of the user's code, and where that came from."""
