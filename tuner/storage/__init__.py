"""Files in a local folder or behind a URI, and the lock on them. It knows nothing of what they hold."""
