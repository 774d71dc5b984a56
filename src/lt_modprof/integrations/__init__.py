"""The ways in. Each turns a framework's events into calls of the recording core."""
