"""Looking into folders that are in use. `Path.glob` and `rglob` raise if one is removed while they look."""

import glob
import os
from pathlib import Path


def matching(folder, pattern):
    return [folder / name for name in glob.glob(pattern, root_dir=folder, include_hidden=True)]


def files_in(folder):
    """At any depth, by their sorted paths from the folder. Links are not followed."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(str(path.relative_to(folder)) for path in found)
