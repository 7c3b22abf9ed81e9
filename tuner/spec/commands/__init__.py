"""A search file's command, and how each value is passed to it."""
