"""What the trials of a run say about its parameters."""
