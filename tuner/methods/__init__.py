"""What to try and what to stop: samplers, schedulers, and the limits that they plan within."""
