"""HTCondor's commands and the well-known attributes that we do not honour, so that none passes in silence.

One whose loss would change what runs is refused, with what to do instead. The others are ignored.
"""

_CONTAINERS = "a 'container_image' runs under Apptainer, on the node's network and with no such setting"
_IMAGE = "name an image with 'container_image'"
_SCRIPT = "do that in the job's own script"
_STOPPING = "a job is stopped by SIGTERM with a short wait, so trap that, or use 'checkpoint_exit_code'"
_REPEATING = "use 'deferral_time' for one run, or have cron run `grid submit`"
_INPUTS = "list the files in 'transfer_input_files'"
_NOOP = "leave such jobs out of the queue statement, or mark a DAG's node NOOP"
_TOKENS = "name a token with 'scitokens_file'"
_OPTIONS = "pass the site's own options in 'batch_extra_submit_args'"
_CLOUDS = "run jobs on a host that you can log in to, added with `grid site add`"


def _by_name(mends: dict[str, str]) -> dict[str, str]:
    return {name: mend for names, mend in mends.items() for name in names.lower().split()}


REFUSED = _by_name(
    {
        "mount_under_scratch": "write in the sandbox or in /tmp, which in a container is the job's own",
        "cron_minute cron_hour cron_day_of_month cron_month cron_day_of_week cron_window": _REPEATING,
        "kill_sig hold_kill_sig remove_kill_sig kill_sig_timeout": _STOPPING,
        "job_max_vacate_time want_graceful_removal": _STOPPING,
        "jar_files public_input_files transfer_common_input stream_input": _INPUTS,
        "noop_job skip_if_dataflow": _NOOP,
        "stack_size core_size coresize": "call ulimit in the job's own script",
        "encrypt_execute_directory primary_unix_group want_job_networking suspend_job_at_exec": _SCRIPT,
        "parallel_script_shadow parallel_script_starter": _SCRIPT,
        "retry_request_disk": "ask for enough in 'request_disk'",
        "use_oauth_services useoauthservices send_credential": _TOKENS,
        "arguments2 environment2": "drop the 2 from its name",
        "checkpoint_destination": "checkpoints are kept on this computer; remove it",
        "concurrency_limits_expr": "name the limits in 'concurrency_limits'",
        "erase_output_and_error_on_restart": "a job that starts afresh has fresh streams; remove it",
        "exit_requirements": "use 'on_exit_remove'",
        "file_remaps append_files": "use 'transfer_input_remaps' and 'transfer_output_remaps'",
        "max_transfer_input_mb max_transfer_output_mb": "name the files, or set the site's 'output_size'",
        "next_job_start_delay": "space the jobs with 'deferral_time', or limit them with 'max_materialize'",
        "periodic_vacate on_evict_checks": "use 'periodic_hold' with 'periodic_release'",
        "run_as_owner": "a job runs as the user who logs in to its site; remove it",
    }
)

REFUSED_ATTRIBUTES = _by_name(
    {
        "WantContainer WantDocker WantOS": _IMAGE,
        "SingularityBind": "set APPTAINER_BIND in 'environment'",
        "REQUIRED_OS DESIRED_OpSyses": "write 'requirements = OpSysMajorVer == 9', or the like",
        "DESIRED_Sites UNDESIRED_Sites": """write 'requirements = member(Site, {"a", "b"})' or the like""",
        "CronMinute CronHour CronDayOfMonth CronMonth CronDayOfWeek": _REPEATING,
        "KillSig HoldKillSig RemoveKillSig JobMaxVacateTime WantGracefulRemoval": _STOPPING,
        "WantCheckpointSignal CheckpointSig SuccessCheckpointExitSignal CheckpointExitCode": _STOPPING,
        "PreCmd PostCmd StackSize": _SCRIPT,
        "IsNoopJob": _NOOP,
        "Args": "use 'arguments'",
        "Env": "use 'environment'",
        "PeriodicVacate": REFUSED["periodic_vacate"],
        "OAuthServicesNeeded": _TOKENS,
        "remote_queue remote_BatchQueue default_queue": "use 'batch_queue'",
        "remote_NodeNumber NodeNumber remote_HostNumber HostNumber": "use 'machine_count' or 'request_cpus'",
        "remote_SMPGranularity SMPGranularity xcount": "use 'request_cpus'",
        "remote_GPUNumber GPUNumber": "use 'request_gpus'",
        "maxMemory": "use 'request_memory'",
        "remote_cerequirements CERequirements remote_GPUModel GPUModel": _OPTIONS,
        "remote_WholeNodes WholeNodes WantWholeNode RequiresWholeMachine": _OPTIONS,
    }
)

# A name of one of these families is taken for a command only if nothing refers to it as a macro.
_REFUSED_BEGINNINGS = _by_name(
    {
        "container_ docker_ singularity_ apptainer_": _CONTAINERS,
        "azure_ cloud_label_ ec2_ gce_ vm_ xen_ wantnametag": _CLOUDS,
        "arc_ nordugrid_ globus_ remote_": _OPTIONS,
        "java_vm_ tool_daemon_": _SCRIPT,
        "gs_": "use an HMAC key in 'aws_access_key_id_file' and 'aws_secret_access_key_file'",
        "require_": "choose among machines with 'requirements'",
        "transform_body_": REFUSED["on_evict_checks"],
    }
)
_REFUSED_ENDINGS = _by_name(
    {"_container_port _hostport": _CONTAINERS, "_oauth_permissions _oauth_resource _oauth_options": _TOKENS}
)

# These ask for labels, records and tuning, or for what happens here anyway. The job runs the same without.
_IGNORED = """
    accounting_group accounting_group_user project_name nice_user batch_id jobset dagman_job_id dagman_log
    allow_arguments_v1 allow_environment_v1 skip_filechecks copy_to_spool interactive_args
    interactive_executable buffer_block_size buffer_files buffer_size compress_files fetch_files local_files
    encrypt_input_files encrypt_output_files dont_encrypt_input_files dont_encrypt_output_files
    cron_prep_time deferral_prep_time delegate_job_gsi_credentials_lifetime disk_usage image_size
    memory_usage email_attributes job_ad_information_attrs job_machine_attrs job_machine_attrs_history_length
    match_list_length keep_claim_idle leave_in_queue load_profile log_xml manifest manifest_dir
    max_job_retirement_time noop_job_exit_code noop_job_exit_signal rendezvousdir starter_debug starter_log
    submit_event_notes submit_event_notes_attrs submit_event_user_notes container_is_common ulog_execute_attrs
    want_ads
"""
IGNORED = frozenset(_IGNORED.split())

_NOTHING = ("false", "no", "never", "undefined", "any", '"any"', '""')
# The values with which a command asks for what happens anyway, if they are not those.
_USUAL = {
    **dict.fromkeys(("kill_sig", "hold_kill_sig", "remove_kill_sig"), ("sigterm", "term", "15")),
    **dict.fromkeys(("erase_output_and_error_on_restart", "want_job_networking", "run_as_owner"), ("true",)),
    "docker_network_type": ("host",),
    "docker_pull_policy": ("always",),
    **dict.fromkeys(("core_size", "coresize", "next_job_start_delay"), ("0",)),
}


def asks_nothing(key: str, text: str) -> bool:
    return not text or text.lower() in _USUAL.get(key, _NOTHING)


def family_mend(key: str) -> str | None:
    """What to do instead, if the name belongs to a cloud, container or other absent feature."""
    mends = [mend for start, mend in _REFUSED_BEGINNINGS.items() if key.startswith(start)]
    mends += [mend for end, mend in _REFUSED_ENDINGS.items() if key.endswith(end)]
    return mends[0] if mends else None
