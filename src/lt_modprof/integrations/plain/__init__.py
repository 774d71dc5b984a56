"""Loops without a trainer: `profile()`, and what it shares with the loops that `lt-modprof run` finds."""
