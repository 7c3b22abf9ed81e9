"""Makes a resume exact for code that has its own training loop."""
