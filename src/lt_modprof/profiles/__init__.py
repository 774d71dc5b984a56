"""The saved data, and what is done to it without a trace: upgrading, folding and merging."""
