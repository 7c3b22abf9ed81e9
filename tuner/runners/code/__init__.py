"""Imports the user's code, from its own folder or from a run's copy."""
