"""Changes values in a user's config file, and leaves every other byte of it as it is."""
