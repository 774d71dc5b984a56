"""Where files are kept, on local and remote folders."""
