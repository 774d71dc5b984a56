"""Traces for other viewers."""
