"""The step as a whole: where its wall time goes, and what bounds it."""
