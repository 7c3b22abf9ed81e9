"""Schedulers decide which trials train on, pause or stop."""
