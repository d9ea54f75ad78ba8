"""Logical files, their metadata and replicas, and what made them. docs/guides/catalog.md is its manual."""
