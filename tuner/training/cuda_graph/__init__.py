"""`loop.graph`: a task's whole step, captured once and replayed with no Python in between."""
