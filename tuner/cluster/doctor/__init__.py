"""`tuner doctor`: what would keep a search from running on a machine or a cluster."""
