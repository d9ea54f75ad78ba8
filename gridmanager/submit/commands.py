"""The submit commands that are honoured. To honour another, add a row and take it out of `unhonoured`."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from . import rules, transfers, unhonoured, values


@dataclass(frozen=True, eq=False)
class SubmitCommand:
    """One command. Its converted text becomes `attribute`, unless a `rule` combines it with others.

    `spellings` has the usual name first. As in HTCondor, the attribute's name is one more spelling.
    """

    spellings: str
    attribute: str = ""
    convert: Callable[[str], Any] = str
    default: object = None
    rule: rules.Rule | None = None

    @cached_property
    def name(self) -> str:
        return self.spellings.split()[0]

    @cached_property
    def keys(self) -> list[str]:
        return f"{self.spellings} {self.attribute}".lower().split()


POLICIES = (
    SubmitCommand("on_exit_remove", "OnExitRemove", values.expression, rule=rules.retries),
    SubmitCommand("on_exit_hold", "OnExitHold", values.expression),
    SubmitCommand("on_exit_hold_reason", "OnExitHoldReason", values.expression),
    SubmitCommand("on_exit_hold_subcode", "OnExitHoldSubCode", values.expression),
    SubmitCommand("periodic_hold", "PeriodicHold", values.expression),
    SubmitCommand("periodic_hold_reason", "PeriodicHoldReason", values.expression),
    SubmitCommand("periodic_hold_subcode", "PeriodicHoldSubCode", values.expression),
    SubmitCommand("periodic_release", "PeriodicRelease", values.expression),
    SubmitCommand("periodic_remove", "PeriodicRemove", values.expression),
)

COMMANDS = (
    # Where the job runs
    SubmitCommand("universe", "JobUniverse", values.universe, 5, rules.universe),
    SubmitCommand("grid_resource", "GridResource", values.grid_resource, rule=rules.universe),
    SubmitCommand("machine_count node_count nodecount", "MaxHosts", values.at_least(1), rule=rules.universe),
    SubmitCommand("requirements", "Requirements", values.expression),
    SubmitCommand("rank preferences", "Rank", values.expression),
    SubmitCommand("batch_queue", "BatchQueue", values.unquoted),
    SubmitCommand("batch_project", "BatchProject", values.unquoted),
    SubmitCommand("batch_runtime", "BatchRuntime", values.seconds),
    SubmitCommand("batch_extra_submit_args", "BatchExtraSubmitArgs", values.shell_words),
    # What it runs
    SubmitCommand("executable", "Cmd", values.file_name, rule=rules.program),
    SubmitCommand("shell", rule=rules.program),
    SubmitCommand("transfer_executable", "TransferExecutable", values.boolean, rule=rules.program),
    SubmitCommand("arguments args", "Arguments", values.arguments, ""),
    SubmitCommand("environment env", "Environment", values.environment, "", rules.environment),
    SubmitCommand("getenv get_env", rule=rules.environment),
    # What it needs
    SubmitCommand("request_cpus requestcpus", "RequestCpus", values.amount, 1),
    SubmitCommand("request_memory requestmemory", "RequestMemory", values.size("M")),
    SubmitCommand("request_disk requestdisk", "RequestDisk", values.size("K")),
    SubmitCommand("request_gpus requestgpus", "RequestGPUs", values.amount),
    SubmitCommand("concurrency_limits", "ConcurrencyLimits", values.concurrency_limits),
    # Its files
    SubmitCommand("initialdir initial_dir job_iwd", "Iwd", rule=rules.initial_directory),
    SubmitCommand("remote_initialdir", "RemoteIwd"),
    SubmitCommand("input stdin", "In", values.file_name, "/dev/null"),
    SubmitCommand("output stdout", "Out", values.file_name, "/dev/null"),
    SubmitCommand("error stderr", "Err", values.file_name, "/dev/null"),
    SubmitCommand("log", "UserLog", values.file_name, rule=rules.event_log),
    SubmitCommand("transfer_input", "TransferIn", values.boolean),
    SubmitCommand("transfer_output", "TransferOut", values.boolean),
    SubmitCommand("transfer_error", "TransferErr", values.boolean),
    SubmitCommand(
        "should_transfer_files", "ShouldTransferFiles", values.whether_to_transfer, rule=rules.transfer
    ),
    SubmitCommand(
        "when_to_transfer_output", "WhenToTransferOutput", values.when_to_transfer, rule=rules.transfer
    ),
    SubmitCommand("transfer_input_files transferinputfiles", "TransferInput", values.file_list),
    SubmitCommand("transfer_input_remaps", "TransferInputRemaps", values.input_remaps),
    SubmitCommand("transfer_output_files transferoutputfiles", "TransferOutput", values.sandbox_list),
    SubmitCommand("transfer_output_remaps", "TransferOutputRemaps", values.remaps),
    SubmitCommand("preserve_relative_paths", "PreserveRelativePaths", values.boolean),
    SubmitCommand("transfer_checkpoint_files", "TransferCheckpoint", values.sandbox_list),
    SubmitCommand("checkpoint_exit_code", "SuccessCheckpointExitCode", values.integer),
    # Its URLs
    SubmitCommand("output_destination", "OutputDestination", transfers.output_destination),
    SubmitCommand("transfer_plugins", "TransferPlugins", transfers.plugins),
    *(SubmitCommand(f"{name} {name.replace('aws', 's3')}", key) for name, key in transfers.KEY_FILES.items()),
    SubmitCommand("aws_region", "AWSRegion"),
    SubmitCommand("catalog_store", "CatalogStore", transfers.location),
    # What it copies, in the data universe
    SubmitCommand("data_source", "DataSource", transfers.location),
    SubmitCommand("data_destination", "DataDestination", transfers.location),
    SubmitCommand("data_fallbacks", "DataFallbacks", transfers.locations),
    SubmitCommand("data_checksum", "DataChecksum", transfers.checksum),
    SubmitCommand("data_register", "DataRegister", values.boolean),
    SubmitCommand("data_retries", "DataRetries", values.at_least(0)),
    # Its life in the queue
    SubmitCommand("priority prio", "JobPrio", values.integer, 0),
    SubmitCommand("batch_name", "JobBatchName", values.unquoted),
    SubmitCommand("description", "JobDescription"),
    SubmitCommand("hold", convert=values.boolean, rule=rules.status),
    SubmitCommand("job_lease_duration", "JobLeaseDuration", values.seconds),
    SubmitCommand("max_retries", "JobMaxRetries", values.at_least(0), rule=rules.retries),
    SubmitCommand("retry_until", convert=values.retry_condition, rule=rules.retries),
    SubmitCommand("success_exit_code", "JobSuccessExitCode", values.integer, rule=rules.retries),
    SubmitCommand("notification", "JobNotification", values.notification),
    SubmitCommand("notify_user", "NotifyUser", values.notify_user),
    *POLICIES,
    # Its credentials
    SubmitCommand("x509userproxy", "x509userproxy", rule=rules.proxy),
    SubmitCommand("use_x509userproxy", convert=values.boolean, rule=rules.proxy),
    SubmitCommand("scitokens_file", "ScitokensFile", rule=rules.token),
    SubmitCommand("use_scitokens use_scitoken", convert=values.boolean_or_auto, rule=rules.token),
)

# Rules that every new job needs, whatever its description leaves out.
ALWAYS = (rules.initial_directory, rules.program, rules.status)

BY_KEY = {key: command for command in COMMANDS for key in command.keys}
BY_ATTRIBUTE = {command.attribute.lower(): command for command in COMMANDS if command.attribute}
DEFAULTS = {command.attribute: command.default for command in COMMANDS if command.default is not None}


@cache
def suggestion(key: str) -> str:
    """The end of a message about `key`, naming the command that it may be a slip for."""
    prefix = "request_" if key.startswith("request_") else ""
    known = (*(command.name for command in COMMANDS), *unhonoured.IGNORED, *unhonoured.REFUSED)
    names = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    close = difflib.get_close_matches(key.removeprefix(prefix), names, 1, 0.66 if prefix else 0.78)
    return f"; did you mean '{prefix}{close[0]}'?" if close else ""
