"""Finds the one series that gives a command its scores, among all that it prints and logs.

Output and messages become `Reading`s, the readings of one context make a `Candidate`, and `choice` picks among those.
"""
