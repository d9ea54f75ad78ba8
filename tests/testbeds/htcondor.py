"""A personal HTCondor pool on loopback, which belongs to the test account."""

from .batch import Batch
from .machine import PREFIX, SYSTEM_PATH, as_user, find_program, make_folder, wait_until, write_file

RELEASE = PREFIX / "htcondor/usr"

CONFIGURATION = """
RELEASE_DIR = {release}
LIB = $(RELEASE_DIR)/lib/condor
LIBEXEC = $(RELEASE_DIR)/libexec/condor
LOCAL_DIR = {folder}/pool
LOG = $(LOCAL_DIR)/log
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCAL_DIR)/run
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD

# Nothing leaves this machine.
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
NETWORK_HOSTNAME = localhost
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:{port}
SHARED_PORT_PORT = {port}

UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost
TRUST_DOMAIN = localhost
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/passwords
SEC_TOKEN_POOL_SIGNING_KEY_FILE = $(SEC_PASSWORD_DIRECTORY)/POOL
SEC_TOKEN_DIRECTORY = $(LOCAL_DIR)/tokens
ALLOW_READ = 127.0.0.1
ALLOW_WRITE = */127.0.0.1
ALLOW_DAEMON = {user}@*/127.0.0.1 condor@*/127.0.0.1
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = $(ALLOW_DAEMON)

NUM_CPUS = {cpus}
MEMORY = 16000
use FEATURE : PartitionableSlot
BASE_CGROUP =
RUNBENCHMARKS = false
PREEN =
DOCKER =
SINGULARITY =
JAVA =
STARTD_DETECT_GPUS =
ENABLE_URL_TRANSFERS = false

# React in a second, where a real pool takes a minute.
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
PERIODIC_EXPR_INTERVAL = 1
MachineMaxVacateTime = 8
GRIDMANAGER_JOB_PROBE_INTERVAL = 1
GRIDMANAGER_CONTACT_SCHEDD_DELAY = 1
"""
QUICK = "SCHEDD_INTERVAL = 1\nUPDATE_INTERVAL = 1\n"
"""With these, every timer is at a second."""


class HTCondor(Batch):
    """`config` holds further configuration lines, and `environment` variables for the daemons and tools.

    Its logs are in `log_folder`. Only the test account may submit: `run("condor_submit", ..., user=True)`.
    """

    dialect = "condor"

    def __init__(self, config="", *, cpus=16, environment=None):
        self._master = find_program(str(RELEASE / "sbin/condor_master"), "HTCondor")
        super().__init__()
        self.programs = {path.name: str(path) for path in RELEASE.glob("*bin/condor_*")}
        self.environment = {"CONDOR_CONFIG": str(self.folder / "condor_config"), **(environment or {})}
        pool = make_folder(self.folder / "pool", self.account)
        self.log_folder = pool / "log"
        for name in ("execute", "lock", "log", "run", "spool"):
            make_folder(pool / name, self.account)
        for name in ("passwords", "tokens"):
            make_folder(pool / name, self.account).chmod(0o700)
        values = {"folder": self.folder, "port": self.reserve_ports()[0], "user": self.account.pw_name}
        text = CONFIGURATION.format(release=RELEASE, cpus=cpus, **values)
        write_file(self.folder / "condor_config", f"{text}{config}\n")

    def start(self):
        environment = {"PATH": f"{RELEASE}/bin:{SYSTEM_PATH}", "HOME": str(self.folder / "pool")}
        self.spawn("master", [self._master, "-f"], environment | self.environment, **as_user(self.account))
        wait_until(lambda: self._ask("condor_status", "-af", "Name").stdout, "an HTCondor slot")
        self._wait_for_schedd()

    def _ask(self, *command):
        return self.run(*command, check=False, user=True)

    def _wait_for_schedd(self):
        wait_until(lambda: self._ask("condor_q").returncode == 0, "the schedd")

    def _has_schedd(self):
        return bool(self.processes_named("condor_schedd"))

    def kill_controller(self):
        """Stop the schedd at once. The master would restart one that was killed behind its back."""
        self.run("condor_off", "-fast", "-daemon", "schedd", user=True)
        wait_until(lambda: not self._has_schedd(), "the schedd to end")

    def start_controller(self):
        self.run("condor_on", "-daemon", "schedd", user=True)
        self._wait_for_schedd()
