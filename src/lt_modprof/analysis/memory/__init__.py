"""Memory by module, and at its peak."""
