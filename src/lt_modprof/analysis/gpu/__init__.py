"""The GPU's timeline: when it idled, why, and what a fix would save."""
