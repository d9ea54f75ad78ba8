"""Real DAGMan, in a personal HTCondor pool, with its timers at their shortest."""

import os
import re

from .htcondor import QUICK, RELEASE, HTCondor
from .machine import ROOT, SYSTEM_PATH, make_folder, wait_until

CONFIGURATION = """
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
DAGMAN_MAX_SUBMITS_PER_INTERVAL = 1000
DAGMAN_MAX_SUBMIT_ATTEMPTS = 1
# With this check it sleeps for 3 s at its start.
DAGMAN_ABORT_DUPLICATES = false
# Otherwise it refuses to keep its log under /tmp.
DAGMAN_USE_STRICT = 0
"""


class DagMan(HTCondor):
    def __init__(self):
        super().__init__(CONFIGURATION + QUICK, environment={"PATH": f"{RELEASE}/bin:{SYSTEM_PATH}"})

    def workspace(self, name):
        return make_folder(self.folder / "dags" / name, self.account)

    def submit(self, folder, file, *options):
        """Returns the id of DAGMan's job."""
        for path in folder.rglob("*") if ROOT else ():
            os.lchown(path, self.account.pw_uid, self.account.pw_gid)
        (folder / f"{file}.dagman.out").unlink(missing_ok=True)
        said = self.run("condor_submit_dag", "-update_submit", *options, file, user=True, cwd=folder).stdout
        return re.search(r"cluster (\d+)", said)[1]

    def wait(self, folder, file):
        """Returns DAGMan's exit code."""
        log = folder / f"{file}.dagman.out"

        def ending():
            text = log.read_text(errors="replace") if log.exists() else ""
            assert 'ERROR "' not in text, f"DAGMan crashed, and would be started for ever: {text[-3000:]}"
            return re.search(r"EXITING WITH STATUS (\d+)", text)

        return int(wait_until(ending, f"DAGMan to finish {folder / file}", 300)[1])
