"""Turns what earlier releases wrote into today's events and saved state. No other package knows of older formats."""
