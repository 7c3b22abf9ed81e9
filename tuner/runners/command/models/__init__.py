"""Finds out which of the files that a script saves by itself earned which score, and keeps those of its result."""
