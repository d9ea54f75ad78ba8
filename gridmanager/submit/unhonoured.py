"""HTCondor's commands that are not honoured, so that none of them passes in silence.

A row in the table of attributes overrides these lists.
"""

import difflib
from functools import cache

from gridmanager.attributes import ATTRIBUTES, BY_COMMAND

_CONTAINERS = "start the container from the job's own script"
_MOVE = "use transfer_output_remaps, or copy the files in the job"
_LATER = "submit with 'hold = true' and release the job when it is due"

# Running the job without these would give other results. Each has its mend.
REFUSED = {
    key: mend
    for keys, mend in {
        "container_image docker_image": _CONTAINERS,
        "output_directory checkpoint_destination": _MOVE,
        "deferral_time cron_minute cron_hour cron_day_of_month cron_month cron_day_of_week": _LATER,
        "arguments2 environment2": "drop the 2 from its name",
        "jar_files public_input_files transfer_common_input": "list the files in transfer_input_files",
        "noop_job skip_if_dataflow": "leave such jobs out of the queue statement",
        "encrypt_execute_directory": "encrypt the data in the job",
        "exit_requirements": "use on_exit_remove",
    }.items()
    for key in keys.split()
    if key not in BY_COMMAND
}

_IGNORED = """
    accounting_group accounting_group_user allowed_execute_duration allowed_job_duration append_files
    batch_id buffer_block_size buffer_files buffer_size compress_files concurrency_limits_expr copy_to_spool
    core_size coresize cron_prep_time cron_window cuda_version dagman_job_id dagman_log deferral_prep_time
    deferral_window delegate_job_gsi_credentials_lifetime disk_usage dont_encrypt_input_files
    dont_encrypt_output_files email_attributes encrypt_input_files encrypt_output_files
    erase_output_and_error_on_restart fetch_files file_remaps hold_kill_sig image_size interactive_args
    interactive_executable job_ad_information_attrs job_machine_attrs job_machine_attrs_history_length
    job_max_vacate_time jobset keep_claim_idle kill_sig kill_sig_timeout leave_in_queue load_profile
    local_files log_xml manifest manifest_dir match_list_length materialize_max_idle max_idle
    max_job_retirement_time max_materialize max_transfer_input_mb max_transfer_output_mb memory_usage
    mount_under_scratch next_job_start_delay nice_user noop_job_exit_code noop_job_exit_signal
    on_evict_checks parallel_script_shadow parallel_script_starter periodic_vacate
    primary_unix_group project_name remove_kill_sig rendezvousdir run_as_owner stack_size starter_debug
    starter_log stream_error stream_input stream_output suspend_job_at_exec transfer_container
    ulog_execute_attrs use_oauth_services useoauthservices want_ads want_graceful_removal
    want_io_proxy want_job_networking allow_arguments_v1 allow_environment_v1 skip_filechecks
    require_gpus retry_request_disk retry_request_memory send_credential wantnametag
"""
IGNORED = frozenset(_IGNORED.split() - BY_COMMAND.keys())

_IGNORED_BEGINNINGS = (
    *("arc_", "aws_", "azure_", "cloud_label_", "container_", "docker_", "ec2_", "gce_", "gpus_m", "gs_"),
    *("java_vm_", "remote_", "require_", "retry_request_", "s3_", "submit_event_", "tool_daemon_"),
    *("transform_body_", "vm_", "xen_"),
)
_IGNORED_ENDINGS = ("_container_port", "_hostport", "_oauth_permissions", "_oauth_resource")

# With these values, a command asks for nothing.
NO_OPS = frozenset({"", "false", "never", "no"})


def in_ignored_family(key: str) -> bool:
    """Whether a name that no macro refers to belongs to a cloud, container or other absent feature."""
    return key.startswith(_IGNORED_BEGINNINGS) or key.endswith(_IGNORED_ENDINGS)


@cache
def suggestion(key: str) -> str:
    """The end of a message about `key`, naming the command that it may be a slip for."""
    prefix = "request_" if key.startswith("request_") else ""
    known = (*(row.command for row in ATTRIBUTES if row.commands), *IGNORED, *REFUSED)
    names = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    close = difflib.get_close_matches(key.removeprefix(prefix), names, 1, 0.66 if prefix else 0.78)
    return f"; did you mean '{prefix}{close[0]}'?" if close else ""
