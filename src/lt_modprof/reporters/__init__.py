"""The ways to show a profile. `sections/` decides what is said, and the renderers beside it draw that."""
