"""`lt-modprof run`: the launcher, and what runs inside the Python processes of its command."""
