"""The files: reading traces, the names and metadata we write into them, and where they are kept."""
