"""Measures what the engine costs beside the training itself. Run it with `python -m`."""
