"""The `[store]` table."""

from __future__ import annotations

from gridmanager.config.readers import Duration, Size, Table


class StoreConfig(Table, frozen=True):
    keep: Duration = 7 * 86400
    """For how long replaced files, and the snapshots of finished jobs, are kept."""
    size: Size = 10 << 30
    """The most that those snapshots may take."""
    pin_above: Size = 256 << 20
    max_copy: Size = 2 << 30
    """What one submit may copy. Its further files are pinned."""
