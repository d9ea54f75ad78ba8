"""Starts a batch job's program on its node: the wrapper, the job file that it reads and the state file that it renames."""
