"""One reader for each format of config file."""
