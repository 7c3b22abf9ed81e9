"""Reads and writes config files, and resolves their references."""
