"""Makes one document of a search file, its bases and its overrides, and takes out its secrets."""
