"""One run, knowing neither a framework nor torch. docs/development.md follows a window through it."""
