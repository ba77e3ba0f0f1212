"""Several torch modules as one callable with a member axis. `Stack` is the entry point."""
