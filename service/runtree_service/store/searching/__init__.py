"""Feeds the log to the index of words."""
