"""Makes deliveries as a site could, and stages them out to a folder."""

import io
import os
import tarfile
import time

from gahp.store import Store
from gridmanager.jobs.job import SNAPSHOT, SNAPSHOT_TIME, SNAPSHOTS, Cluster, Job, JobId, State
from gridmanager.sandbox import replaced
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.snapshots import sources_of
from gridmanager.sandbox.stageout import stage_out, staging_folder

FOLDER = (tarfile.DIRTYPE, "")


def link(target):
    return tarfile.SYMTYPE, target


def contents(folder):
    return {
        str(path.relative_to(folder)): link(os.readlink(path)) if path.is_symlink() else path.read_text()
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


class SubmitFolder:
    """`home` is the job's folder. `outside` and the manager's `state` lie beside it."""

    def __init__(self, root):
        self.root, self.home, self.outside = root, root / "home", root / "outside"
        for folder in (self.home, self.outside, root / "state/spool"):
            folder.mkdir(parents=True)
        self.store = Store(root / "state/store")
        (self.outside / "secret").write_text("secret")
        self.write({"run.sh": "mine", "job.sub": "mine"})

    def write(self, files, mode=0o644):
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)
            (self.home / name).chmod(mode)

    def submit(self, proc=0, **attributes):
        """Whatever changes after it returns has a later time, however coarse the file system's clock is."""
        ad = {"Iwd": str(self.home), "Cmd": f"{self.home}/run.sh", "JobSubmitFile": f"{self.home}/job.sub"}
        ad |= {"GridUmask": 0, SNAPSHOT_TIME: time.time(), SNAPSHOT: os.urandom(4).hex()} | attributes
        job = Job(JobId(1, proc), Cluster(1, ad), State.COLLECTING, {})
        if "TransferInput" in ad or "ProjectDir" in ad:
            with self.store.writing() as writer:
                trees = {source: writer.put_tree(writer.record(source)) for source in sources_of(job)}
                writer.keep(f"{SNAPSHOTS}/{ad[SNAPSHOT]}", trees)
        tick = self.root / "state/tick"
        while tick.touch() or tick.stat().st_ctime <= ad[SNAPSHOT_TIME]:
            time.sleep(0.001)
        return job

    def deliver(self, members, large=(), mode=0o644, outcome=RunOutcome.SUCCEEDED, job=None, **attributes):
        """`/stdout` and `/stderr` among the members are the streams."""
        job = job or self.submit(**attributes)
        with staging_folder(job, f"tag{job.id.proc}", self.root / "state") as folder:
            with tarfile.open(folder / "pack.tar", "w") as pack:
                for name, content in members.items():
                    member = tarfile.TarInfo(name)
                    member.mode, member.mtime = mode, 1_500_000_000
                    if name in ("/stdout", "/stderr"):
                        (folder / name[1:]).write_text(content)
                    elif isinstance(content, str):
                        member.size = len(content)
                        pack.addfile(member, io.BytesIO(content.encode()))
                    else:
                        member.type, member.linkname = content
                        pack.addfile(member)
            for number in range(len(large)):
                (folder / f"large.{number}").write_text("large")
            sandbox = OutputSandbox(folder, {"large": [(name, mode) for name in large]})
            return stage_out(job, sandbox, outcome, self.store, SpoolQuota(None, None, None))

    def landed(self):
        """What is at home besides the program and the submit file. All else must be as it was."""
        assert sorted(os.listdir(self.root)) == ["home", "outside", "state"]
        assert contents(self.outside) == {"secret": "secret"}
        found = contents(self.home)
        assert (found.pop("run.sh"), found.pop("job.sub")) == ("mine", "mine")
        return found

    def recoverable(self):
        return sorted(
            (
                os.path.relpath(file.path, self.home),
                self.store.folder.joinpath("objects", file.member.content).read_text(),
            )
            for file in replaced.versions(self.store)
        )
