"""The rows of a profile's tables."""
