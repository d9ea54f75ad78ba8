"""Starts a batch job on its node: the wrapper, the job file that it reads, and the state file."""
