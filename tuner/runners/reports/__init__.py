"""What a function or a command reports: its scores and its checkpoints."""
