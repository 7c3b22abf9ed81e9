"""Gives each trial a copy of the user's folder to run in, and keeps what it writes there."""
