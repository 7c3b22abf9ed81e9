"""Disturbs searches of every kind of code, and checks that each exported model scores what the run says."""
