"""Batch scripts, as submit commands. docs/reference/batch-scripts.md is their manual."""
