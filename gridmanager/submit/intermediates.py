"""What a job's other commands may not say of its intermediate files."""

import posixpath

from gridmanager.client.paths import is_url, split_list, split_remaps
from gridmanager.errors import shown
from gridmanager.jobs.intermediates import ATTRIBUTE, lies_in

from .job import Ad, JobCommands


def check_intermediates(job: JobCommands, ad: Ad) -> None:
    if not (names := [posixpath.normpath(name) for name in split_list(ad.get(ATTRIBUTE) or "")]):
        return
    if "." in names:
        raise job.error("intermediate_files", "'.' is the whole sandbox; name files or folders in it")
    for name in map(posixpath.normpath, split_list(ad.get("TransferOutput") or "")):
        if name not in names and lies_in(name, names):
            raise job.error(
                "intermediate_files",
                f"the output {shown(name)} lies in a folder that stays at the site; write it elsewhere",
            )
    for name, target in split_remaps(ad.get("TransferOutputRemaps") or "").items():
        name = posixpath.normpath(name)
        if is_url(target) and (lies_in(name, names) or any(lies_in(own, [name]) for own in names)):
            raise job.error(
                "intermediate_files", f"{shown(name)} cannot both stay and be remapped; keep one of the two"
            )
