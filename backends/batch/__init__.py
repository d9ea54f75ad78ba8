"""Submits attempts to a batch system and follows them, so that each runs exactly once."""
