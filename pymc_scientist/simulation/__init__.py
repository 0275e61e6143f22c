"""Running simulators: where, with which seeds, and what is kept of each run."""
