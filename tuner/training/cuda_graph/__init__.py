"""`loop.graph`: a task's whole update, captured once and replayed with no Python in between."""
