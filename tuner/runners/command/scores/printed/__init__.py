"""Reads the objective from what a command prints: lines, tables and progress bars. `stream.py` is the way in."""
