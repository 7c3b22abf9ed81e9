"""Shows a search as text: in a terminal, a log or a notebook."""
