"""Finds a straggler in the short histories that all ranks keep, with no window."""
