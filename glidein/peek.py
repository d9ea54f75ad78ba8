"""The size in which a running job's streams are read. It stands alone, so that `grid` loads it quickly."""

PEEK_BYTES = 1 << 20
"""A part that is shorter is the stream's end so far."""
