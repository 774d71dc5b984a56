"""Floating-point operations and memory traffic, beside the GPU's peaks."""
