"""One training run, knowing no framework: its windows, step clock, ranks and worker process."""
