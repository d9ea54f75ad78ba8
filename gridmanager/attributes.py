"""The one table of the job attributes that users set: their commands, their paths, and who may set them."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Universe:
    """The values of JobUniverse. DATA is ours: the first number that HTCondor leaves free."""

    VANILLA, SCHEDULER, GRID, PARALLEL, LOCAL, DATA = 5, 7, 9, 11, 12, 14
    BESIDE_THE_MANAGER = (SCHEDULER, LOCAL)
    """Their jobs run on this computer, in their own folders."""


UNIVERSES = {
    name.lower(): code for name, code in vars(Universe).items() if type(code) is int and name.isupper()
}


class ValueKind(StrEnum):
    """What a remote user may give. Only the last two can be expressions."""

    FLAG = "true or false"
    NUMBER = "a number"
    TEXT = "plain text"
    LONG_TEXT = "plain text, which may be long"
    PATHS = "plain text that names files"
    VALUE = "plain text, a number, true or false"
    AMOUNT = "a number or a short expression"
    EXPRESSION = "an expression"


class PathUse(Enum):
    """What a job does with the files that an attribute names on the submitting computer."""

    READ = auto()
    WRITTEN = auto()
    CREDENTIAL = auto()


class JobAttribute(NamedTuple):
    name: str
    """Empty for a command that only takes part in a rule."""
    commands: str = ""
    """The submit command's spellings, the usual one first. As in HTCondor, `name` is mostly one more."""
    syntax: str = "text"
    """The function of `submit/values.py` that converts the command's text."""
    remote: ValueKind | None = None
    """None if a remote user may not set it, so a new attribute starts out closed."""
    path: PathUse | None = None
    default: object = None
    rule: str = ""
    """The function of `submit/rules.py` that sets it, if it follows from several commands."""
    literal: type | None = None
    """The manager needs a plain value of this type, so `+Name` cannot make it an expression."""
    permission: str = ""
    """What a remote user needs in order to set it."""
    editable: bool = True
    """Whether a remote user may change it after the submit."""

    @property
    def command(self) -> str:
        return self.commands.partition(" ")[0]

    @property
    def keys(self) -> list[str]:
        """All the spellings of its command, in order of precedence."""
        name = "" if self.name in _NO_SPELLINGS else self.name
        return f"{self.commands} {name}".lower().split() if self.commands else []


_NO_SPELLINGS = ("In", "Out", "Err", "TransferInput", "TransferOutput", "MaxHosts")
"""To condor_submit, these names are macros."""
CUSTOM_REQUESTS = "GridCustomRequests"
"""What `request_NAME` asks for, as `NAME:COUNT,...`."""
INHERITED = "GridInheritedEnvironment"
"""The variables that `getenv` takes, written as `Environment` is. The manager moves them to a file."""
ENVIRONMENT_FILE = "GridEnvironmentFile"
"""Names that file, which is private."""
DESCRIPTION = "GridDescription"
"""In a submit's first ad: all that is needed to make its jobs again. The manager keeps it apart."""
SOFTWARE = "SoftwareFile"
SOFTWARE_VARIABLES = "GridSoftwareVariables"
"""The submitter's variables for package indexes. They may hold passwords, so no queued job has them."""
OVERRIDES = "GridOverrides"
"""The KEY=VALUE words with which a job has been edited, in order."""
SCRIPT = "GridScript"
"""What else its batch script says, as JSON: see `jobs/script.py`."""
REREAD = "GridReread"
"""The attributes that a retry has changed because its batch script had been edited."""
ARRAY_INDEX = "ArrayTaskId"
PARAMETERS = "GridParameters"
"""The text of each of its parameters, as JSON: see `parameters.py`."""
RECIPE = "GridRecipe"
"""As JSON, a checksum of each command and macro that decides what it computes, and an empty one for
each such parameter. Under the empty name are the names of its submit file and tables, between slashes."""
STUDY, STUDY_SIZE, STUDY_FILES = "GridStudy", "GridStudySize", "GridStudyFiles"
"""Of a batch that extends another: the study's first batch, how many jobs it had, and `same` or `new` if the
user has said which code is meant."""
MODULES = "Modules"
ERROR_LINE = "ErrorLine"
"""The last line of the error output of its last run, if that failed."""
TASK_FUNCTION, TASK_CALL, TASK_WORKER = "GridTaskFunction", "GridTaskCall", "GridTaskWorker"
"""Of an executor's task: its function and arguments, as `executor/runner.py` reads them, and a word that is
the same for tasks which can share a process."""
GLIDEIN_PLAN = "GlideinPlan"
"""The name of a plan for starting glide-ins that is only for such jobs."""
INTERACTIVE = "GridInteractive"
"""It only holds an allocation and a sandbox for `grid shell`."""
IO_PROXY = "WantIOProxy"

Row = JobAttribute
FLAG, NUMBER, TEXT, LONG_TEXT, PATHS, _, AMOUNT, EXPRESSION = ValueKind
READ, WRITTEN, CREDENTIAL = PathUse

# fmt: off
ATTRIBUTES = (
    # Where the job runs
    Row("JobUniverse", "universe", "universe", NUMBER, None, Universe.VANILLA, "universe", int,
        editable=False),
    Row("GridResource", "grid_resource", "grid_resource", rule="universe", literal=str),
    Row("GridSite", remote=TEXT),
    Row("MaxHosts", "machine_count node_count nodecount", "positive", NUMBER, rule="universe"),
    Row("MinHosts", remote=NUMBER),
    Row("Requirements", "requirements", "requirements", EXPRESSION),
    Row("Rank", "rank preferences", "expression", EXPRESSION),
    Row("BatchQueue", "batch_queue", "unquoted", TEXT),
    Row("BatchProject", "batch_project", "unquoted", TEXT),
    Row("BatchRuntime", "batch_runtime", "seconds", AMOUNT, rule="time_limit"),
    Row("AllowedExecuteDuration", "allowed_execute_duration", "seconds", AMOUNT),
    Row("", "allowed_job_duration", "seconds", rule="time_limit"),
    Row("BatchExtraSubmitArgs", "batch_extra_submit_args", "shell_words", TEXT, literal=str,
        permission="batch_options"),
    # What it runs
    Row("Cmd", "executable", "file_name", PATHS, READ, rule="program", literal=str, editable=False),
    Row("", "shell", rule="program"),
    Row("TransferExecutable", "transfer_executable", "boolean", FLAG, rule="program", editable=False),
    Row("Arguments", "arguments args", "arguments", LONG_TEXT, default="", literal=str),
    Row("Environment", "environment env", "environment", LONG_TEXT, None, "", "environment", str),
    Row("", "getenv get_env", rule="environment"),
    Row(INHERITED, remote=LONG_TEXT),
    Row(OVERRIDES, remote=LONG_TEXT),
    Row(MODULES, "modules", "modules", TEXT, literal=str),
    Row(SCRIPT, remote=LONG_TEXT, permission="batch_options"),
    Row(REREAD, remote=LONG_TEXT),
    Row(ARRAY_INDEX, remote=NUMBER),
    Row(PARAMETERS, remote=LONG_TEXT),
    Row(RECIPE, remote=LONG_TEXT),
    Row(STUDY, remote=NUMBER, editable=False),
    Row(STUDY_SIZE, remote=NUMBER, editable=False),
    Row(STUDY_FILES, remote=TEXT, editable=False),
    Row(SOFTWARE, "software", "unquoted", rule="software", literal=str),
    Row(INTERACTIVE, remote=FLAG, editable=False),
    Row("HookKeyword", remote=TEXT, permission="hooks"),
    # Its container
    Row("ContainerImage", "container_image", "unquoted", PATHS, READ, rule="container", editable=False),
    Row("", "docker_image", "unquoted", rule="container"),
    Row("TransferContainer", "transfer_container", "boolean", FLAG, rule="container", editable=False),
    Row("ContainerTargetDir", "container_target_dir", "unquoted", TEXT, rule="container"),
    Row("DockerOverrideEntrypoint", "docker_override_entrypoint", "boolean", FLAG, rule="container"),
    # What it needs
    Row("RequestCpus", "request_cpus", "amount", AMOUNT, default=1),
    Row("RequestMemory", "request_memory", "mebibytes", AMOUNT),
    Row("RetryRequestMemory", "retry_request_memory", "text", AMOUNT, rule="more_memory"),
    Row("NextRequestMemory", "retry_request_memory_increase", "mebibytes", AMOUNT, rule="more_memory"),
    Row("MaxRequestMemory", "retry_request_memory_max", "mebibytes", AMOUNT, rule="more_memory"),
    Row("RetryBatchRuntime", "retry_batch_runtime", "text", AMOUNT, rule="more_time"),
    Row("NextBatchRuntime", "retry_batch_runtime_increase", "seconds", AMOUNT, rule="more_time"),
    Row("MaxBatchRuntime", "retry_batch_runtime_max", "seconds", AMOUNT, rule="more_time"),
    Row("RequestDisk", "request_disk", "kibibytes", AMOUNT),
    Row("RequestGPUs", "request_gpus", "amount", AMOUNT),
    Row("RequireGPUs", "require_gpus", "expression", EXPRESSION, rule="gpus"),
    Row("", "gpus_minimum_capability", "amount", rule="gpus"),
    Row("", "gpus_maximum_capability", "amount", rule="gpus"),
    Row("", "gpus_minimum_memory", "mebibytes", rule="gpus"),
    Row("", "gpus_minimum_runtime cuda_version", "cuda_version", rule="gpus"),
    Row(CUSTOM_REQUESTS, remote=TEXT),
    Row("ConcurrencyLimits", "concurrency_limits", "concurrency_limits", TEXT),
    # Its files
    Row("Iwd", "initialdir initial_dir job_iwd", "text", PATHS, rule="initial_directory", literal=str,
        editable=False),
    Row("ProjectDir", "project_dir", "unquoted", PATHS, rule="project", literal=str, editable=False),
    Row("RemoteIwd", "remote_initialdir", "text", TEXT, literal=str),
    Row("In", "input stdin", "file_name", PATHS, READ, "/dev/null", literal=str),
    Row("Out", "output stdout", "file_name", PATHS, WRITTEN, "/dev/null", literal=str),
    Row("Err", "error stderr", "file_name", PATHS, WRITTEN, "/dev/null", literal=str),
    Row("UserLog", "log", "file_name", PATHS, WRITTEN, rule="event_log", literal=str, editable=False),
    Row("OpenMode", "open_mode", "open_mode", TEXT, rule="open_mode", literal=str),
    Row("TransferIn", "transfer_input", "boolean", FLAG),
    Row("TransferOut", "transfer_output", "boolean", FLAG),
    Row("TransferErr", "transfer_error", "boolean", FLAG),
    Row("StreamOut", "stream_output", "boolean", FLAG),
    Row("StreamErr", "stream_error", "boolean", FLAG),
    Row("ShouldTransferFiles", "should_transfer_files", "whether_to_transfer", TEXT, rule="transfer"),
    Row("WhenToTransferOutput", "when_to_transfer_output", "when_to_transfer", TEXT, rule="transfer"),
    Row("TransferInput", "transfer_input_files transferinputfiles", "file_list", PATHS, READ, literal=str),
    Row("TransferInputRemaps", "transfer_input_remaps", "input_remaps", LONG_TEXT),
    Row("TransferOutput", "transfer_output_files transferoutputfiles", "sandbox_list", LONG_TEXT,
        literal=str),
    Row("IntermediateFiles", "intermediate_files", "sandbox_list", LONG_TEXT, literal=str),
    Row("TransferOutputRemaps", "transfer_output_remaps", "remaps", PATHS, WRITTEN, literal=str),
    Row("OutputDirectory", "output_directory", "file_name", PATHS, WRITTEN, rule="transfer", literal=str),
    Row("GridUmask", remote=NUMBER),
    Row("GridStdout"),
    Row("GridStderr"),
    Row(ERROR_LINE),
    Row("PreserveRelativePaths", "preserve_relative_paths", "boolean", FLAG),
    Row("TransferCheckpoint", "transfer_checkpoint_files", "sandbox_list", LONG_TEXT, literal=str),
    Row("SuccessCheckpointExitCode", "checkpoint_exit_code", "integer", NUMBER),
    Row(IO_PROXY, "want_io_proxy", "boolean", FLAG),
    # Its URLs
    Row("OutputDestination", "output_destination", "output_destination", LONG_TEXT),
    Row("TransferPlugins", "transfer_plugins", "plugins"),
    Row("EC2AccessKeyId", "aws_access_key_id_file s3_access_key_id_file", "text", PATHS),
    Row("EC2SecretAccessKey", "aws_secret_access_key_file s3_secret_access_key_file", "text", PATHS),
    Row("EC2SessionToken", "aws_session_token_file s3_session_token_file", "text", PATHS),
    Row("AWSRegion", "aws_region", "text", TEXT),
    Row("CatalogStore", "catalog_store", "location"),
    # What it copies, in the data universe
    Row("DataSource", "data_source", "location", LONG_TEXT),
    Row("DataDestination", "data_destination", "location", LONG_TEXT),
    Row("DataFallbacks", "data_fallbacks", "locations", LONG_TEXT),
    Row("DataChecksum", "data_checksum", "checksum", TEXT),
    Row("DataRegister", "data_register", "boolean", FLAG, editable=False),
    Row("DataRetries", "data_retries", "count", NUMBER),
    Row("DataEndpoints", remote=TEXT, editable=False),
    Row("DataOverwrite", "data_overwrite", "boolean", FLAG),
    Row("DataAskedTime", editable=False),
    # Its life in the queue
    Row("JobPrio", "priority prio", "integer", NUMBER, default=0, literal=int),
    Row("JobBatchName", "batch_name", "unquoted", TEXT, literal=str),
    Row("JobDescription", "description", "text", TEXT),
    Row("JobAnnotation", remote=TEXT),
    Row("JobCategory", remote=TEXT),
    Row("", "hold", "boolean", rule="status"),
    Row("JobStatus", remote=NUMBER, editable=False),
    Row("HoldReason", remote=TEXT, editable=False),
    Row("HoldReasonCode", remote=NUMBER, editable=False),
    Row("GridDependency", "dependency", "dependency", LONG_TEXT, literal=str),
    Row("GridDependencyFailure", "dependency_failure", "dependency_failure", TEXT, literal=str),
    Row("DeferralTime", "deferral_time", "text", NUMBER, rule="deferral"),
    Row("DeferralWindow", "deferral_window", "seconds", NUMBER, rule="deferral"),
    Row("JobMaterializeMaxIdle", "max_idle materialize_max_idle", "positive", NUMBER),
    Row("JobMaterializeLimit", "max_materialize", "integer", NUMBER),
    Row("TimerRemove", remote=NUMBER),
    Row("JobLeaseDuration", "job_lease_duration", "seconds", NUMBER),
    Row("JobMaxRetries", "max_retries", "count", NUMBER, rule="retries"),
    Row("", "retry_until", "retry_condition", rule="retries"),
    Row("JobSuccessExitCode", "success_exit_code", "integer", NUMBER, rule="retries"),
    Row("JobNotification", "notification", "notification", NUMBER),
    Row("NotifyUser", "notify_user", "notify_user", TEXT, permission="notify"),
    # Its policies
    Row("OnExitRemove", "on_exit_remove", "expression", EXPRESSION, rule="retries"),
    Row("OnExitHold", "on_exit_hold", "expression", EXPRESSION),
    Row("OnExitHoldReason", "on_exit_hold_reason", "expression", EXPRESSION),
    Row("OnExitHoldSubCode", "on_exit_hold_subcode", "expression", EXPRESSION),
    Row("PeriodicHold", "periodic_hold", "expression", EXPRESSION),
    Row("PeriodicHoldReason", "periodic_hold_reason", "expression", EXPRESSION),
    Row("PeriodicHoldSubCode", "periodic_hold_subcode", "expression", EXPRESSION),
    Row("PeriodicRelease", "periodic_release", "expression", EXPRESSION),
    Row("PeriodicRemove", "periodic_remove", "expression", EXPRESSION),
    # Its credentials
    Row("x509userproxy", "x509userproxy", "text", PATHS, CREDENTIAL, rule="proxy"),
    Row("", "use_x509userproxy", "boolean", rule="proxy"),
    Row("ScitokensFile", "scitokens_file", "text", PATHS, CREDENTIAL, rule="token"),
    Row("TokenServers", "token_servers", "text", TEXT),
    Row("", "use_scitokens use_scitoken", "boolean_or_auto", rule="token"),
)
# fmt: on

BY_NAME = {row.name.lower(): row for row in ATTRIBUTES if row.name}
BY_COMMAND = {key: row for row in ATTRIBUTES for key in row.keys}
DEFAULTS = {row.name: row.default for row in ATTRIBUTES if row.default is not None}
OUTPUT_NOTES = ("ProjectHint", "OutputMoved", "OutputSkipped")
"""The manager's words on those of a job's files that are not where it or its user expects them."""


def output_note(text_of: Callable[[str], object]) -> str:
    """Those words as one. `text_of` gives an attribute of the job."""
    return "; ".join(str(text) for name in OUTPUT_NOTES if (text := text_of(name)))


def paths(*uses: PathUse) -> tuple[str, ...]:
    """The names of the attributes whose paths have one of these uses."""
    return tuple(row.name for row in ATTRIBUTES if row.path in uses)
