"""Turns what is wanted into a DAG. It is a client of the manager; docs/guides/planner.md is its manual."""
