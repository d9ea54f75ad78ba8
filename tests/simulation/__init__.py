"""A seeded simulation of the exactly-once promise. docs/concepts/exactly-once.md says what is real in it."""
