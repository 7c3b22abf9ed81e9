"""The blocks of a search file that have fixed keys."""
