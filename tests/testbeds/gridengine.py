"""A private Grid Engine cell. Its daemons listen on every address, so it has a network namespace."""

import re
import socket
import subprocess
from pathlib import Path

from .batch import Batch, require_namespaces
from .machine import find_program, make_folder, wait_until, write_file
from .nodes import make_nodes

COMMANDS = ("qacct", "qalter", "qconf", "qdel", "qhold", "qhost", "qmod", "qrls", "qstat", "qsub")
DAEMONS = ("sge_qmaster", "sge_execd")
SHARE = Path("/usr/share/gridengine")
LIB = Path("/usr/lib/gridengine")


def _with_values(text, **values):
    """Change lines of Grid Engine's `name value` format, in which a backslash continues a line."""
    text = text.replace("\\\n", "")
    for name, value in values.items():
        text, found = re.subn(rf"(?m)^{name}\s.*", f"{name} {value}", text)
        text += "" if found else f"{name} {value}\n"
    return text


class GridEngine(Batch):
    """One host with `cpus` slots, and the parallel environments `smp` (one host) and `mpi` (any hosts).

    With `nodes`, it has so many hosts that are apart, and `tight` gives two slots on each and allows tasks.
    Further keywords go into the global configuration, such as `max_u_jobs=2`.
    """

    dialect = "sge"
    queue = "all.q"

    def __init__(self, *, cpus=16, nodes=0, **configuration):
        # The commands on PATH are wrappers, which run a compiler and twenty more programs on each call.
        self._daemons = {name: find_program(str(LIB / name), "Grid Engine") for name in DAEMONS}
        programs = {name: find_program(str(LIB / name), "Grid Engine") for name in COMMANDS}
        require_namespaces("Grid Engine")
        super().__init__()
        self.programs = programs
        self.host = socket.gethostname().split(".")[0]
        self.environment = {
            "SGE_ROOT": str(self.folder),
            "SGE_CELL": "default",
            "SGE_ARCH": subprocess.check_output(SHARE / "util/arch", text=True).strip(),
            "SGE_QMASTER_PORT": "6444",
            "SGE_EXECD_PORT": "6445",
        }
        self._cpus, self._configuration = cpus, configuration
        self._controller = None
        self.nodes = [f"node{number + 1}" for number in range(nodes)]
        if nodes:
            self.programs["qrsh"] = str(LIB / "qrsh")
            self._configuration |= {"rsh_command": "builtin", "rsh_daemon": "builtin"}

    def start(self):
        self.make_namespace()
        entries = make_nodes(self, self.nodes) if self.nodes else {self.host: self.enter}
        self._create_cell()
        self.start_controller()
        self._create_queue()
        for enter in entries.values():
            self._spawn_daemon("sge_execd", enter)
        # A sixth column holds the states of a queue that is not ready.
        ready = re.compile(r"(?m)^all\.q\S*( +\S+){4} *$")
        wait_until(
            lambda: len(ready.findall(self.run("qstat", "-f").stdout)) == len(entries), "Grid Engine's queue"
        )

    def _create_cell(self):
        common = make_folder(make_folder(self.folder / "default") / "common")
        for name in ("spooldb", "qmaster", "qmaster/job_scripts", "execd"):
            make_folder(self.folder / name)
        for name in ("bin", "lib", "util", "utilbin"):
            (self.folder / name).symlink_to(f"/var/lib/gridengine/{name}")

        def default(name, **values):
            text = (SHARE / f"default-{name}").read_text().replace("/var/spool/gridengine", str(self.folder))
            return write_file(common / name, _with_values(text, **values))

        default("bootstrap", admin_user="none", ignore_fqdn="true")
        write_file(common / "act_qmaster", f"{self.host}\n")
        write_file(common / "host_aliases", f"{self.host} localhost\n")
        # When a job ends, all processes on the machine that have its extra group are killed. So each cell
        # needs groups of its own, and a reserved block of ports gives numbers that no other has.
        groups = [port + 30_000 for port in self.reserve_ports()]
        settings = {"mailer": "/bin/true", "load_report_time": "00:00:05", **self._configuration}
        settings["gid_range"] = f"{groups[0]}-{groups[-1]}"
        self.run(LIB / "spoolinit", "berkeleydb", "libspoolb", self.folder / "spooldb", "init")
        self.run(LIB / "spooldefaults", "configuration", default("configuration", **settings))
        self.run(LIB / "spooldefaults", "complexes", SHARE / "util/resources/centry")
        self.run(LIB / "spooldefaults", "usersets", SHARE / "util/resources/usersets")
        self.run(LIB / "spooldefaults", "managers", "root")

    def _create_queue(self):
        def load(option, template, **values):
            self.run("qconf", option, write_file(self.folder / "object", _with_values(template, **values)))

        self.run("qconf", "-as", self.host)
        scheduler = self.run("qconf", "-ssconf").stdout
        load("-Msconf", scheduler, schedule_interval="0:0:1", flush_submit_sec=1, flush_finish_sec=1)
        unused = ("user_lists", "xuser_lists", "start_proc_args", "stop_proc_args", "qsort_args")
        rules = {"mpi": "$fill_up", "smp": "$pe_slots"} | ({"loose": 2, "tight": 2} if self.nodes else {})
        for name, rule in rules.items():
            load(
                "-Ap",
                "".join(f"{key} NONE\n" for key in unused),
                pe_name=name,
                slots=9999,
                allocation_rule=rule,
                control_slaves="TRUE" if name == "tight" else "FALSE",
                job_is_first_task="TRUE",
                urgency_slots="min",
                accounting_summary="FALSE",
            )
        # The queue keeps Grid Engine's awkward defaults: jobs run under csh, whatever their first line says.
        queue = self.run("qconf", "-sq").stdout
        values = {
            "slots": self._cpus,
            "load_thresholds": "NONE",
            "pe_list": " ".join(rules),
            "notify": "00:00:02",
        }
        values["tmpdir"] = make_folder(self.folder / "tmp")  # jobs' folders there are named by id alone
        load("-Aq", queue, qname=self.queue, hostlist=" ".join(self.nodes or [self.host]), **values)

    def _spawn_daemon(self, name, enter):
        # SGE_ND keeps a daemon in the foreground.
        return self.spawn(name, [*enter, self._daemons[name]], {**self.environment, "SGE_ND": "1"})

    def start_controller(self):
        if self._controller is None:
            self._controller = self._spawn_daemon("sge_qmaster", self.enter)
            wait_until(lambda: self.run("qconf", "-sh", check=False).returncode == 0, "sge_qmaster")

    def kill_controller(self):
        if self._controller:
            self._controller.kill()
            self._controller.wait()
            self._controller = None
