"""Shows a search in the Ray dashboard."""
