"""What the callback does during a fit. It drives the Trainer without importing Lightning."""
