"""A program for any DRMAA library: `drmaa_program.py MODULE FOLDER` prints what it saw, as JSON."""

import importlib
import json
import sys
from pathlib import Path

drmaa, folder = importlib.import_module(sys.argv[1]), Path(sys.argv[2])
Action, Template = drmaa.JobControlAction, drmaa.JobTemplate
seen = {}


def attempt(call, *arguments):
    try:
        call(*arguments)
    except drmaa.errors.DrmaaException as error:
        return type(error).__name__
    return "accepted"


def shell(script, *arguments, **attributes):
    template = session.createJobTemplate()
    template.remoteCommand = "/bin/sh"
    template.args = ["-c", script, "sh", *arguments]
    template.workingDirectory = str(folder)
    template.outputPath = template.errorPath = ":/dev/null"
    for name, value in attributes.items():
        setattr(template, name, value)
    return template


def ending(id):
    try:
        info = session.wait(id, session.TIMEOUT_WAIT_FOREVER)
    except Exception as error:  # the drmaa package has no class for "no usage information"
        return str(error).partition(":")[0]
    assert info.jobId == id
    if info.hasExited:
        return info.exitStatus
    return info.terminatedSignal if info.hasSignal else "aborted" if info.wasAborted else None


seen["before"] = attempt(drmaa.Session.exit)
with drmaa.Session() as session:
    seen["version"] = str(session.version)
    seen["second session"] = attempt(drmaa.Session.initialize)

    (folder / "in").write_text("fed\n")
    streams = shell(
        'cat; printf "[%s]" "$@" "$GREETING"; pwd >&2; exit 3',
        *("two words", "$(Cluster)", "$$(Name)", "it's", 7),
        jobEnvironment={"GREETING": "$(HOME) $$(Arch)"},
        inputPath=":in",
        outputPath=f":{Template.WORKING_DIRECTORY}/out",
        errorPath=f":{folder}/err",
    )
    first = session.runJob(streams)
    killed = session.runJob(shell("kill -ALRM $$"))
    missing = session.runJob(shell("", workingDirectory=str(folder / "missing")))
    bulk = shell("echo out; echo err >&2", outputPath=f":part.{Template.PARAMETRIC_INDEX}", joinFiles=True)
    parts = session.runBulkJobs(bulk, 2, 9, 3)
    held = shell("true", jobSubmissionState=drmaa.JobSubmissionState.HOLD_STATE)
    released, dropped = session.runJob(held), session.runJob(held)
    session.deleteJobTemplate(held)
    later = session.runJob(shell("true", startTime="2037/01/01 00:00"))

    seen["held"] = session.jobStatus(released)
    seen["no wait"] = attempt(session.wait, released, session.TIMEOUT_NO_WAIT)
    seen["short synchronize"] = attempt(session.synchronize, [released, first], 1)
    seen["resume"] = attempt(session.control, released, Action.RESUME)
    seen["later"] = [session.jobStatus(later)]
    for action in Action.HOLD, Action.RELEASE:
        session.control(later, action)
        seen["later"].append(session.jobStatus(later))
    session.control(released, Action.RELEASE)
    for id in dropped, later:
        session.control(id, Action.TERMINATE)

    session.synchronize([session.JOB_IDS_SESSION_ALL], session.TIMEOUT_WAIT_FOREVER, False)
    singles = first, killed, missing, released, dropped, later
    seen["states"] = [session.jobStatus(id) for id in singles]
    seen["endings"] = [ending(id) for id in singles]
    seen["reaped"] = attempt(session.wait, first)
    seen["unknown"] = attempt(session.jobStatus, "987654.1")

    session.synchronize(parts[:1], session.TIMEOUT_WAIT_FOREVER, True)
    rest = [session.wait(session.JOB_IDS_SESSION_ANY) for _ in parts[1:]]
    seen["any"] = sorted(parts.index(info.jobId) for info in rest)
    seen["usage"] = all(float(rest[0].resourceUsage[name]) >= 0 for name in ("cpu", "ru_wallclock"))
    seen["none left"] = attempt(session.wait, session.JOB_IDS_SESSION_ANY)
    seen["files"] = {path.name: path.read_text().replace(str(folder), "FOLDER") for path in folder.iterdir()}
seen["after"] = attempt(session.jobStatus, first)


def public(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


groups = drmaa.Session, Template, drmaa.JobInfo, drmaa.JobState, Action, drmaa.JobSubmissionState
interface = {f"{group.__name__}.{name}": "" for group in groups for name in public(group)}
for name in public(drmaa):
    if isinstance(value := getattr(drmaa, name), bytes | int):
        interface[name] = repr(value)
    elif name.endswith("Exception"):
        interface[name] = [base.__name__ for base in value.__mro__]
    elif callable(value):
        interface[name] = ""
print(json.dumps({"seen": seen, "interface": interface}))
