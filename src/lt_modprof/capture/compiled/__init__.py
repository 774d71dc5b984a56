"""The modules inside torch.compile's graphs."""
