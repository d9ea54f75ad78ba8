"""Workflows in DAGMan's language. docs/guides/workflows.md is the manual."""
