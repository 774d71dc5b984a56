"""What is timed outside windows: each step, and the whole run."""
