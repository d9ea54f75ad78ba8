"""Data placement: transfers as jobs, and the URLs among jobs' files. docs/guides/data.md is its manual."""
