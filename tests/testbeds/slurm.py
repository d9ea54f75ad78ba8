"""A private Slurm cluster on loopback: munged, slurmctld and a slurmd for each node."""

import contextlib
import getpass
import os
import socket
import subprocess
import time

from tests.processes import folder_of

from .batch import Batch, require_namespaces
from .machine import PREFIX, Missing, find_program, make_folder, wait_until, write_file
from .nodes import address, make_nodes

COMMANDS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
ROLL_CALL_SECONDS = 8
NEWER = PREFIX / "slurm/usr"


class Slurm(Batch):
    """Nodes `node1`... with `cpus` each. `config` holds slurm.conf lines, which override the defaults.

    `node_config` adds to each node's line in turn, and `files` go beside slurm.conf. It is Debian 12's Slurm,
    or with `newer` Debian 13's. With `offline`, it has a network namespace with no route out. With `apart`,
    so has each node, which then also has its own name and processes.
    """

    dialect = "slurm"
    queue = "main"

    def __init__(
        self,
        config="",
        *,
        cpus=16,
        min_job_age=300,
        nodes=1,
        node_config=(),
        files=(),
        newer=False,
        offline=False,
        apart=False,
    ):
        self._daemons = {name: find_program(name, "Slurm") for name in ("munged", "slurmctld", "slurmd")}
        programs = {name: find_program(name, "Slurm") for name in COMMANDS}
        self._node_prefix, self._offline, self._apart = [], offline or apart, apart
        if self._offline:
            require_namespaces("Slurm with no network")
        if newer:
            programs = {name: find_program(str(NEWER / "bin" / name), "Slurm 24.11") for name in COMMANDS}
            if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
                raise Missing("a second Slurm needs root, for a mount namespace")
            # The path of slurmstepd is compiled in.
            mount = f'mount --bind {NEWER}/sbin/slurmstepd-wlm /usr/sbin/slurmstepd && exec "$@"'
            self._node_prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
            config += f"\nPluginDir={next(NEWER.glob('lib/*/slurm-wlm'))}"
            files = {"cgroup.conf": "CgroupPlugin=disabled\n", **dict(files)}
        super().__init__()
        for name in ("slurmctld", "slurmd") if newer else ():  # each tells what it is by its name
            self._daemons[name] = self.folder / name
            self._daemons[name].symlink_to(NEWER / f"sbin/{name}-wlm")
        self.programs = programs
        self.nodes = [f"node{number + 1}" for number in range(nodes)]
        self.environment = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._controller = None
        self._roll_called = 0.0
        self._configure(config, cpus, min_job_age, dict(zip(self.nodes, node_config, strict=False)))
        for name, text in dict(files).items():
            write_file(self.folder / name, text)

    def _configure(self, config, cpus, min_job_age, node_config):
        ports, folder = self.reserve_ports(), self.folder
        host = socket.gethostname().split(".")[0]
        controller, *addresses = (
            address(n) if self._apart else "127.0.0.1" for n in range(len(self.nodes) + 1)
        )
        defaults = {
            "ClusterName": f"test{ports[0]}",
            "SlurmctldHost": f"{host}({controller})",
            "SlurmctldPort": ports[0],
            "SrunPortRange": f"{ports[len(self.nodes) + 1]}-{ports[-1]}",
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": getpass.getuser(),
            "SlurmdUser": getpass.getuser(),
            "AuthInfo": f"socket={folder}/munge.socket",
            "StateSaveLocation": make_folder(folder / "state"),
            "SlurmdSpoolDir": f"{folder}/spool-%n",
            "SlurmctldPidFile": f"{folder}/slurmctld.pid",
            "SlurmdPidFile": f"{folder}/%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "JobAcctGatherType": "jobacct_gather/none",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "MinJobAge": min_job_age,
            "KillWait": 5,
            "ReturnToService": 2,
        }
        # Every Slurm command complains of a repeated key.
        given = {line.partition("=")[0].strip().lower() for line in config.splitlines()}
        given |= {"communicationparameters"} if self._apart else set()
        lines = [f"{key}={value}" for key, value in defaults.items() if key.lower() not in given]
        lines += [
            f"NodeName={node} NodeHostname={node} NodeAddr={own} Port={port} CPUs={cpus} "
            + node_config.get(node, "RealMemory=16000")
            for node, own, port in zip(self.nodes, addresses, ports[1:], strict=False)
        ]
        lines.append(f"PartitionName={self.queue} Nodes=ALL Default=YES MaxTime=INFINITE State=UP")
        write_file(folder / "slurm.conf", "\n".join([*lines, config, ""]))

    def start(self):
        if self._offline:
            self.make_namespace()
        entries = make_nodes(self, self.nodes) if self._apart else dict.fromkeys(self.nodes, self.enter)
        key = write_file(self.folder / "munge.key", os.urandom(128).hex(), 0o600)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("pid", "seed")]
        munge = self.folder / "munge.socket"
        self.spawn(
            "munged", [self._daemons["munged"], "-F", f"--key-file={key}", f"--socket={munge}", *files]
        )
        wait_until(munge.exists, "munged")
        self.start_controller()
        for node in self.nodes:
            make_folder(self.folder / f"spool-{node}")
            command = [*entries[node], *self._node_prefix, self._daemons["slurmd"], "-D", "-N", node]
            self.spawn(node, command, self.environment)
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%t").stdout.split() == ["idle"], "idle Slurm nodes")

    def start_controller(self):
        if self._controller is None:
            command = [*self.enter, self._daemons["slurmctld"], "-D"]
            self._controller = self.spawn("slurmctld", command, self.environment)
            wait_until(lambda: "is UP" in self.run("scontrol", "ping", check=False).stdout, "slurmctld")
            self._roll_called = time.monotonic()

    def kill_controller(self):
        """SIGKILL slurmctld. As in a real crash, it forgets what happened since it last saved its state."""
        if self._controller:
            self._controller.kill()
            self._controller.wait()
            self._controller = None

    def lose_state(self):
        """Start the controller again with no jobs, and with its ids from the beginning."""
        self.kill_controller()
        for path in self.folder.glob("**/job_state*"):
            path.unlink()
        self.start_controller()

    def repair(self):
        """Do as an administrator would after a crash.

        A controller that has forgotten a launch repeats it. The node refuses that, and is drained for it.
        """
        if "drain" in self.run("sinfo", "-h", "-o", "%T").stdout:
            self.run("scontrol", "update", f"node={','.join(self.nodes)}", "state=resume", check=False)
        # One that has forgotten a job's end keeps its cores taken. It misses the job only when the node
        # registers, twenty seconds or more after the start; and nodes do that unasked every half hour.
        if time.monotonic() > self._roll_called + ROLL_CALL_SECONDS and self._has_phantoms():
            self._roll_called = time.monotonic()
            self.run("scontrol", "reconfigure", check=False)
        # A requeued job would wait two minutes, for its first credential to expire.
        for row in self.run("squeue", "-h", "-r", "-t", "pending", "-o", "%i %r").stdout.splitlines():
            if row.endswith(" BeginTime"):
                self.run("scontrol", "update", f"job={row.split()[0]}", "StartTime=now", check=False)

    def _has_phantoms(self):
        """Whether a job has been listed as running for a while, though no node has a folder for it."""
        rows = map(str.split, self.run("squeue", "-h", "-t", "running", "-o", "%A %M").stdout.splitlines())
        folders = (f"spool-*/job{int(id):05}" for id, age in rows if not age.startswith(("0:0", "0:1")))
        return any(not any(self.folder.glob(folder)) for folder in folders)

    def describe(self):
        yield from (self.folder / "slurmctld.log").read_text(errors="replace").splitlines()[-8:]
        yield from self.run("sinfo", "-h", "-N", "-o", "%N %T %C %E").stdout.splitlines()
        yield from self.run("squeue", "-h", "-o", "%i %j %T %r %M").stdout.splitlines()[:10]

    def owns(self, pid):
        # slurmstepd leaves its parent and overwrites its environment, but stays in the cluster's folder.
        return super().owns(pid) or folder_of(pid) == self.folder

    def stop(self):
        if self._controller:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.run("scancel", f"--user={self.account.pw_name}", check=False, timeout=10)
        self._controller = None
        super().stop()
