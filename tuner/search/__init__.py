"""What to try and what to stop. It knows nothing of torch or Ray, so it also runs in simulated time."""
