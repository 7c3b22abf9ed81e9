"""The search file: reading, validation, the space, injection and constraints."""
