"""A job's files on this computer: stage-out, which puts its outputs in place, and the spools."""
