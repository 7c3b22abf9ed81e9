"""Ends the processes that a trial leaves behind."""
