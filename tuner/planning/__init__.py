"""Decides what each worker does. It knows nothing of torch or Ray, so it also runs in simulated time."""
