"""A device given `--trust`: it fetches signed tasks, and runs each in a process of its own."""
