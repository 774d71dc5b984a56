"""Times how long this rank waits for the others, in steps that no window records."""
