"""The jobs of the launch contract, and all that their user must see, whichever route they take.

In a case, SITE stands for a folder that the job's node can read and write.
"""

from dataclasses import dataclass, field

HOG = "perl -e '$x = 1 x $ARGV[0]; sleep 2' 60000000"
STEP = 'read n <step; echo "step $n"; echo "more $n" >&2; echo $((n + 1)) >step; [ $n = 2 ] || exit 85'
CHECKPOINTS = "checkpoint_exit_code = 85\ntransfer_input_files = step\n"
LONG_AGO = 1000000000.5
THREADS = "echo $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS"
HOOKS = {
    "prepare": 'echo made >by-hook; echo "Environment = \\"FROM=hook\\""; echo \'Arguments = "changed"\'',
    "update": "grep -E '^(JobState|Case) ' | sort >update.new; mv update.new updated",
    "tidy": "{ echo $1; grep -E '^(Exit(Code|Reason|BySignal)|Environment) ' | sort; } >ending",
    "note": 'echo "$1" >>SITE/fates',
    "refuse": "echo no licence >&2; exit 7",
    "wrap": '[ -n "$REFUSE" ] || WRAPPED=yes exec "$@"; echo closed >"$_CONDOR_WRAPPER_ERROR_FILE"',
}
SETTINGS = """
    [sites.NAME.hooks.full]
    prepare_job = "SITE/prepare"
    update_job_info = "SITE/update"
    job_exit = "SITE/tidy"
    update_every = 1
    [sites.NAME.hooks.strict]
    prepare_job = "SITE/refuse"
    [sites.NAME.hooks.untidy]
    job_exit = "SITE/refuse"
    [sites.NAME.hooks.noted]
    job_exit = "SITE/note"
    [[sites.NAME.routes]]
    when = 'Case == "setup"'
    setup = "export A=setup B=setup OMP_NUM_THREADS=7; echo noise; cd /"
    [[sites.NAME.routes]]
    when = 'Case == "bad_setup"'
    setup = "echo no such module >&2; false"
    [[sites.NAME.routes]]
    when = 'Case == "container"'
    image = "SITE/image"
    setup = "PATH=TOOLS:$PATH; export APPTAINER_USERNS=1"
"""


@dataclass
class Case:
    script: str
    commands: str = ""
    sees: dict = field(default_factory=dict)
    """How what its user sees differs from USUAL."""
    given: dict = field(default_factory=dict)
    """The text and mode of each file in its folder at home."""


USUAL = {"state": "completed", "ExitCode": 0, "NumJobStarts": 1, "out": "", "err": "", "made": {}}


def held(code, reason, starts):
    ending = {"state": "held", "ExitCode": None, "out": None, "err": None}
    return ending | {"HoldReasonCode": code, "reason": reason, "NumJobStarts": starts}


CASES = {
    "streams": Case(
        'cat; printf "%s|" "$@"; echo oops >&2; exit 3',
        "input = in\narguments = \"'a  b' '' $HOME *\"",
        {"state": "failed", "ExitCode": 3, "out": "typed\na  b||$HOME|*|", "err": "oops\n"},
        {"in": ("typed\n", 0o644)},
    ),
    "joined": Case("echo 1; echo 2 >&2; echo 3", "error = out", {"out": "1\n2\n3\n", "err": None}),
    "signal": Case(
        "ulimit -c 0; kill -s SEGV $$", sees={"state": "failed", "ExitCode": None, "ExitSignal": 11}
    ),
    "kills_its_group": Case("trap '' TERM; trap 'kill 0' EXIT; echo whole", sees={"out": "whole\n"}),
    "dies_with_its_group": Case(
        "echo so far; kill -s HUP 0",
        sees={"state": "failed", "ExitCode": None, "ExitSignal": 1, "out": "so far\n"},
    ),
    "environment": Case(
        f'{THREADS}; echo "$gm_work $gm_run $SLURM_ARRAY_TASK_MIN"; [ "$PWD" = "$_CONDOR_SCRATCH_DIR" ]',
        'request_cpus = 2\nenvironment = "MKL_NUM_THREADS=5 gm_work=a gm_run=b SLURM_ARRAY_TASK_MIN=9"',
        {"out": "2 5 2\na b 9\n"},
    ),
    "from_an_allocation": Case(
        'echo "${LSB_JOBID-none} ${LSB_QUEUE-none} $KEPT"',
        'environment = "LSB_JOBID=5 LSB_QUEUE=old KEPT=1"',
        {"out": "none none 1\n"},
    ),
    "odd_variable": Case(
        "", 'executable = /usr/bin/printenv\narguments = a.b\nenvironment = "a.b=1"', {"out": "1\n"}
    ),
    "odd_variable_and_path": Case(
        "",
        'executable = lr=1.sh\nenvironment = "a.b=1 PATH=/absent"',
        {"out": "ran\n"},
        {"lr=1.sh": ("#!/bin/sh\necho ran\n", 0o755)},
    ),
    "odd_variable_and_no_program": Case(
        "",
        'executable = SITE/absent\ntransfer_executable = false\nenvironment = "a.b=1"',
        held(6, "SITE/absent: it, or the interpreter on its #! line, was not found", 1),
    ),
    "modes": Case(
        "stat -c '%n %a' . fixed tool data data/private",
        "transfer_input_files = fixed, tool, data",
        {"out": ". 700\nfixed 444\ntool 750\ndata 755\ndata/private 600\n"},
        {"fixed": ("x" * 300_000, 0o444), "tool": ("", 0o750), "data/private": ("", 0o600)},
    ),
    "outputs": Case(
        """echo new >new; echo more >>changed; mkdir -p folder/empty __pycache__; echo 1 >folder/a
        echo 2 >.hidden; echo 3 >..two; echo 4 >'two\nlines'; ln -s folder/a link; echo >__pycache__/a.pyc
        echo NEW >data/deep/edited; echo 5 >data/added
        touch -r sly sly.time; echo NEW >sly; touch -r sly.time sly; rm sly.time
        chmod 750 folder; chmod 700 folder/empty; chmod 640 folder/a
        touch -d @1000000000.5 folder/* folder""",
        "transfer_input_files = changed, untouched, data, sly",
        {
            "made": {"new": "new\n", "changed": "old\nmore\n", "folder/a": "1\n", "link": "1\n"}
            | {".hidden": "2\n", "..two": "3\n", "two\nlines": "4\n", "sly": "NEW\n"}
            | {"data/deep/edited": "NEW\n", "data/added": "5\n"},
            "stamps": {
                "folder": (0o750, LONG_AGO),
                "folder/empty": (0o700, LONG_AGO),
                "folder/a": (0o640, LONG_AGO),
            },
        },
        dict.fromkeys(("changed", "untouched", "data/deep/edited", "data/same", "sly"), ("old\n", 0o644)),
    ),
    "moved_inputs": Case(
        "mv a c; mv b a; mv c b; mv d renamed",
        "transfer_input_files = a, b, d",
        {"made": {"a/deep/f": "b\n", "b/deep/f": "a\n", "renamed/deep/f": "d\n"}},
        {f"{name}/deep/f": (f"{name}\n", 0o644) for name in "abd"},
    ),
    "bad_outputs": Case(
        """mkdir locked; for name in a locked/f secret z; do echo $name >$name; done; chmod 0 secret locked
        yes | head -c 1200000 >large; touch -d @1000000000.5 large; chmod 200 large
        mkfifo pipe; ln -s loop loop""",
        sees={
            "made": {name: f"{name}\n" for name in ("a", "locked/f", "secret", "z")}
            | {"large": "y\n" * 600_000},
            "stamps": {"large": (0o600, LONG_AGO)},
            "OutputSkipped": "not brought back: loop, pipe",
        },
    ),
    "above": Case(
        "mkdir ../results ../tmp ../../kept; echo 1 >../results/x.csv; echo 2 >../tmp/y; echo 3 >../log\n"
        "echo 4 >../.hidden; chmod 500 ../results; echo 5 >../../kept/z; echo 6 >../../job",
        sees={
            "made": {
                f"above-sandbox{name}": f"{number}\n"
                for number, name in enumerate(
                    ("/results/x.csv", "/tmp/y", "/log", "/.hidden", "-2/kept/z", "-2/job"), 1
                )
            }
        },
    ),
    "declared": Case(
        "mkdir -p d/e; echo 1 >d/e/f; echo 2 >g; echo 3 >h",
        'transfer_output_files = d, g\ntransfer_output_remaps = "g = kept/g2"',
        {"made": {"d/e/f": "1\n", "kept/g2": "2\n"}},
    ),
    "on_path": Case(
        "", "executable = echo\ntransfer_executable = false\narguments = found", {"out": "found\n"}
    ),
    "no_first_line": Case("", "executable = bare", {"out": "by sh\n"}, {"bare": ("echo by sh\n", 0o644)}),
    "no_interpreter": Case(
        "",
        "executable = odd",
        held(6, "odd: it, or the interpreter on its #! line, was not found", 1),
        {"odd": ("#!/no/such/shell\n", 0o755)},
    ),
    "no_folder": Case(
        "", "remote_initialdir = SITE/absent", held(6, "cannot enter the folder SITE/absent", 1)
    ),
    "no_stdin": Case(
        "", "input = SITE/absent\ntransfer_input = false", held(6, "cannot open SITE/absent", 1)
    ),
    "checkpoints": Case(
        STEP,
        CHECKPOINTS,
        {"out": "step 0\nstep 1\nstep 2\n", "err": "more 0\nmore 1\nmore 2\n", "made": {"step": "3\n"}},
        {"step": ("0\n", 0o644)},
    ),
    "checkpoints_in_place": Case(
        f"exec 2>/dev/null; {STEP}; cat data/a",
        CHECKPOINTS.replace("step", "step, data") + "remote_initialdir = SITE/own\n"
        "output = stream\ntransfer_output = false\ntransfer_output_files = stream",
        {"out": None, "made": {"stream": "step 0\nstep 1\nstep 2\na\n"}},
        {"step": ("0\n", 0o644), "data/a": ("a\n", 0o644)},
    ),
    "usage": Case(f"head -c 3000000 /dev/urandom >.big; {HOG}; rm .big", sees={"usage": True}),
    "small": Case("exec sleep 3", sees={"small": True}),
    "setup": Case(
        f'echo $A $B; {THREADS}; [ "$PWD" = "$_CONDOR_SCRATCH_DIR" ]',
        'environment = "B=job"',
        {"out": "setup job\n7 1 1\n"},
    ),
    "bad_setup": Case("", sees=held(6, "no such module; its setup line failed", 1)),
    "hooks": Case(
        'echo "$1 $FROM"; until [ -e updated ]; do sleep 0.1; done; exit 3',
        '+HookKeyword = "Full"\ntransfer_output_files = by-hook, updated, ending',
        {
            "state": "failed",
            "ExitCode": 3,
            "out": "changed hook\n",
            "made": {
                "by-hook": "made\n",
                "updated": 'Case = "hooks"\nJobState = "Running"\n',
                "ending": 'exit\nEnvironment = "FROM=hook"\nExitBySignal = false\nExitCode = 3\n'
                'ExitReason = "exited normally with status 3"\n',
            },
        },
    ),
    "hook_refuses": Case(
        "",
        '+HookKeyword = "strict"',
        held(19, "the PREPARE_JOB hook SITE/refuse exited with 7: no licence", 0),
    ),
    "hook_warns": Case(
        "",
        '+HookKeyword = "untidy"',
        {"HookWarning": "the JOB_EXIT hook SITE/refuse exited with 7: no licence"},
    ),
}

WRAPPED = {
    "wrapped": Case("echo $WRAPPED", sees={"out": "yes\n"}),
    "turned_away": Case(
        "", 'environment = "REFUSE=1"', held(6, "the job wrapper SITE/wrap failed: closed", 1)
    ),
}
# The globs lead to where each runner keeps other jobs' sandboxes and credentials.
CONTAINER = Case(
    """cat /mark given - "$BEARER_TOKEN_FILE"; echo "$WORDS"; echo >/tmp/own && echo made >made
    for file in "${BEARER_TOKEN_FILE%/*}"/../* ../* ../../../../inbox SITE/note; do
        case "$BEARER_TOKEN_FILE $PWD" in *"${file##*/}"*) ;; *) [ ! -e "$file" ] || echo "sees $file" ;; esac
    done; echo above >../log""",
    "transfer_input_files = given\ninput = given\nscitokens_file = token\nenvironment = \"WORDS='a  b'\"",
    {
        "out": "inside\ngiven\ngiven\nsecret\na  b\n",
        "made": {"made": "made\n", "above-sandbox/log": "above\n"},
    },
    {"given": ("given\n", 0o644), "token": ("secret\n", 0o600)},
)
