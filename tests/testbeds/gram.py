"""A real Globus gatekeeper with the fork job manager, and the site's GridFTP server."""

from tests.folders import files_in

from .enclosure import Enclosure
from .grid_security import ORGANISATION
from .machine import find_program, kill_all, make_folder, write_file


class Gatekeeper(Enclosure):
    """At `target`, with GridFTP at `gridftp`. The site can call this machine only on `callback_port`."""

    def __init__(self, authority, host=None):
        names = ("globus-gatekeeper", "globus-job-manager", "globus-gridftp-server")
        self._gatekeeper, self._job_manager, self._gridftp = (find_program(name, "Globus") for name in names)
        super().__init__(authority, host)
        self.target = f"gt5 localhost:{self.port}/jobmanager-fork"
        self.gridftp = f"localhost:{self.ports[1]}"
        self.callback_port = self.ports[2]
        self.workdir = self.home / 'it\'s a "$(folder)"'
        self.options = ["--set", f"folder={self.workdir}", "--set", f"gridftp={self.gridftp}"]
        self.state = make_folder(self.folder / "state", self.account)

    def start(self):
        self.enclose([port for port in self.ports if port != self.callback_port], [self.callback_port])
        logs, services = (
            make_folder(self.folder / "logs", self.account),
            make_folder(self.folder / "services"),
        )
        managers, transfers = f"{self.ports[3]},{self.ports[19]}", f"{self.ports[20]},{self.ports[-1]}"
        options = {
            "globus-toolkit-version": "6.2",
            "log-pattern": logs / "job-manager.log",
            "log-levels": "ERROR|WARN",
            "state-file-dir": self.state,
            "globus-job-dir": self.home,
            "cache-location": self.home / "cache",
            "globus-tcp-port-range": managers,
            "x509-cert-dir": self.authority.certificates,
            "globus-gatekeeper-host": "localhost",
            "globus-gatekeeper-port": self.port,
            "globus-gatekeeper-subject": f'"{ORGANISATION}/CN=localhost"',
        }
        lines = [f"-{option} {value}\n" for option, value in options.items()]
        config = write_file(self.folder / "job-manager.conf", "".join([*lines, "-disable-usagestats\n"]))
        entry = f"stderr_log,local_cred - {self._job_manager} globus-job-manager -conf {config} -type fork\n"
        for name in ("jobmanager", "jobmanager-fork"):
            write_file(services / name, entry)
        command = [self._gatekeeper, "-f", "-p", self.port, "-l", logs / "gatekeeper.log", "-home", "/usr"]
        command += ["-grid_services", services, "-gridmap", self.map]
        command += ["-x509_cert_dir", self.authority.certificates]
        self.spawn_inside("gatekeeper", [*command, "-x509_user_cert", self.cert, "-x509_user_key", self.key])
        command = [self._gridftp, "-p", self.ports[1], "-port-range", transfers, "-disable-usage-stats"]
        self.spawn_inside("gridftp", [*command, "-l", logs / "gridftp.log"])
        self.await_port(self.port)
        self.await_port(self.ports[1])

    def leftovers(self):
        """The job manager's state files, and the jobs' folders."""
        states = [self.state / name for name in files_in(self.state)]
        return [*(path for path in states if path.match("job.*")), *self.workdir.glob("*")]

    def kill_job_manager(self):
        """As in a crash. Its jobs go on."""
        managers = self.processes_named("globus-job-man")
        assert managers
        kill_all(managers)

    def describe(self):
        return [line for log in self.folder.glob("logs/j*") for line in log.read_text().splitlines()[-10:]]
