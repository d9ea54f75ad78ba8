"""A real ARC CE with its REST interface, which runs jobs by forking."""

import grp
from pathlib import Path

from .enclosure import Enclosure
from .machine import SYSTEM_PATH, find_program, make_folder, write_file

SHARE = Path("/usr/share/arc")
# ARC's scripts sleep for 5 s to cancel a job, and for 10 s between costly looks for jobs that have ended.
SLEEP = """#!/bin/sh
read -r caller </proc/$PPID/comm
case $caller in
cancel-fork-job) exec /bin/sleep 1 ;;
scan-fork-job)
    for _ in $(seq 30); do
        /bin/sleep 2
        ! grep -qs -e CANCELING -e exitcode= {control}/processing/*.status {sessions}/*.diag || break
    done ;;
*) exec /bin/sleep "$@" ;;
esac
"""


class ArcCe(Enclosure):
    """At `target`, with the one queue `fork`. Each job has a folder in `sessions`."""

    def __init__(self, authority, host=None):
        find_program("arched", "ARC CE")
        super().__init__(authority, host)
        self.url = f"https://localhost:{self.port}/arex"
        self.target, self.options = f"arc {self.url}", []
        self.control, self.sessions, self._logs, self._scratch = (
            make_folder(self.folder / name, self.account)
            for name in ("control", "sessions", "logs", "scratch")
        )

    def start(self):
        self.enclose([self.port])
        self._scratch.chmod(0o1777)
        config = write_file(self.folder / "arc.conf", self._configuration())
        # Without this file, the start script spends minutes on making 4096-bit parameters.
        group = ["-algorithm", "DH", "-pkeyopt", "group:ffdhe2048"]
        write_file(
            self.control / "dhparam.pem", self.authority.run("openssl", "genpkey", "-genparam", *group).stdout
        )
        programs = make_folder(self.folder / "bin")
        write_file(programs / "sleep", SLEEP.format(control=self.control, sessions=self.sessions), 0o755)
        variables = {"ARC_CONFIG": config, "TMPDIR": self._scratch, "PATH": f"{programs}:{SYSTEM_PATH}"}
        script = f"{SHARE}/arc-arex-start && {SHARE}/arc-arex-ws-start"
        self.spawn_inside("start", ["sh", "-c", script], **variables)
        self.await_port(self.port)

    def leftovers(self):
        """The ids of the jobs that the CE knows."""
        return sorted(path.name.split(".")[1] for path in self.control.glob("job.*.description"))

    def describe(self):
        states = [f"{path.name}: {path.read_text().strip()}" for path in self.control.glob("*/job.*.status")]
        return [*states, *(self._logs / "arex.log").read_text(errors="replace").splitlines()[-10:]]

    def _configuration(self):
        logs = self._logs
        return f"""
[common]
hostname = localhost
x509_host_key = {self.key}
x509_host_cert = {self.cert}
x509_cert_dir = {self.authority.certificates}
x509_voms_dir = {self.authority.environment["X509_VOMS_DIR"]}
[authgroup:test]
file = {self.map}
[mapping]
map_to_user = test {self.account.pw_name}:{grp.getgrgid(self.account.pw_gid).gr_name}
[lrms]
lrms = fork
[arex]
user = {self.account.pw_name}
controldir = {self.control}
sessiondir = {self.sessions}
tmpdir = {self._scratch}
logfile = {logs}/arex.log
joblog = {logs}/jobs.log
helperlog = {logs}/helper.log
pidfile = {logs}/arex.pid
[arex/ws]
wsurl = {self.url}
logfile = {logs}/ws.log
pidfile = {logs}/ws.pid
[arex/ws/jobs]
allowaccess = test
[infosys]
logfile = {logs}/info.log
[infosys/glue2]
[infosys/cluster]
[queue:fork]
"""
