"""From a recorded window to its profile and files. Only this package starts threads and processes."""
