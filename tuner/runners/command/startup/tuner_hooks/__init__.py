"""Hooks into the libraries that a script uses. `sitecustomize` imports each file when it is needed."""
