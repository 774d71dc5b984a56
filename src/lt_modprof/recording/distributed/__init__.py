"""What the ranks tell each other, through the c10d store."""
