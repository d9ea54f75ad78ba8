"""DAGs that between them use every keyword which HTCondor 23.9 and we both honour.

The DONE command is only in their rescue files, because in a DAG file it crashes that version.
Every job and script is `step`, which adds its arguments to the file `trace`. It exits with the code in its
second argument; but one written `CODE?` counts only until there is a file `mended`.
"""

import textwrap

STEP = """#!/bin/sh
echo "$(basename "$PWD" | sed 's/^case-.*/./') $*" >> {folder}/trace
case $2 in
  *\\?) test -e {folder}/mended || exit "${{2%?}}" ;;
  kill) kill -9 $$ ;;
  block) test -e {folder}/mended || {{ touch {folder}/blocked; exec sleep 900; }} ;;
  after-block) until test -e {folder}/blocked; do sleep 0.2; done; test -e {folder}/mended || exit "$3" ;;
  alone) mkdir {folder}/alone.$3 || exit 9; sleep 0.3; rmdir {folder}/alone.$3 ;;
  twice) test -e {folder}/once.$1 || {{ touch {folder}/once.$1; exit "$3"; }} ;;
  copy) cp "$3" "$4" ;;
  *) exit "$2" ;;
esac
"""

COMMANDS = "universe = scheduler\nexecutable = {folder}/step\n"
SUBMIT = COMMANDS + "arguments = $(JOB) $(how:0) $(more:)\nqueue\n"

CASES = {
    "diamond": {
        "main.dag": r"""
            # Keywords in any case, a continued line, and a node that is named before it is defined.
            PARENT A CHILD B \
                C
            job A n.sub
            JOB B n.sub DIR inside
            JOB C n.sub NOOP
            Job D n.sub
            JOB E n.sub DONE
            JOB lone n.sub
            parent B C E child D lone
            VARS B how="3?"
            VARS D more="$(DAG_PARENT_NAMES:none)x"
            VARS D more="retry$(RETRY) \\ y"
            SCRIPT PRE C step C-pre 0 $JOB
            SAVE_POINT_FILE B b.save
            DOT main.dot
            SET_JOB_ATTR Purpose = "comparison"
        """,
        "inside/n.sub": SUBMIT,
    },
    "scripts": {
        "main.dag": """
            JOB saved n.sub
            VARS saved how="4"
            SCRIPT PRE saved step saved-pre 0 $JOB $RETRY $MAX_RETRIES
            SCRIPT POST saved step saved-post 0 $RETURN $PRE_SCRIPT_RETURN $EXIT_CODES
            JOB spoilt n.sub
            SCRIPT POST spoilt step spoilt-post 5? $RETURN $PRE_SCRIPT_RETURN
            JOB barred n.sub
            SCRIPT PRE barred step barred-pre 6?
            SCRIPT POST barred step barred-post 0
            JOB skipped n.sub
            SCRIPT PRE skipped step skipped-pre 7
            SCRIPT POST skipped step skipped-post 1
            PRE_SKIP skipped 7
            JOB killed n.sub
            VARS killed how="kill"
            SCRIPT POST killed step killed-post 0 $RETURN
            JOB deferred n.sub
            SCRIPT DEFER 8 1 PRE deferred step deferred-pre twice 8
            JOB written later.sub
            SCRIPT PRE written step written-pre copy n.sub later.sub
            JOB unwritten never.sub
            SCRIPT POST unwritten step unwritten-post 0 $RETURN
            JOB scriptless n.sub
            SCRIPT PRE scriptless ./no-such-script
            JOB below n.sub
            PARENT skipped saved CHILD below
            JOB debugged n.sub NOOP
            SCRIPT DEBUG debug.txt ALL POST debugged /bin/echo from the script
        """
    },
    "retries": {
        "main.dag": """
            JOB third third.sub
            RETRY third 4
            SCRIPT PRE third step third-pre 0 $RETRY $MAX_RETRIES
            JOB never n.sub
            VARS never how="1?" more="$(RETRY)"
            RETRY never 2
            JOB unless n.sub
            VARS unless how="42?"
            RETRY unless 5 UNLESS-EXIT 42
            JOB post n.sub
            SCRIPT POST post step post-post twice 3
            RETRY post 1
            JOB absent absent.sub
            RETRY absent 3
            SCRIPT PRE absent step absent-pre 0
            JOB below n.sub
            PARENT never CHILD below
            CONFIG dagman.config
        """,
        "third.sub": COMMANDS + "left = 2 - $(RETRY)\narguments = third $INT(left)\nqueue\n",
        "dagman.config": "DAGMAN_RESET_RETRIES_UPON_RESCUE = false\n",
    },
    "descriptions": {
        "main.dag": """
            SUBMIT-DESCRIPTION shared {
                universe = scheduler
                executable = {folder}/step
                arguments = $(JOB) 0 $(colour) $ENV(GREETING)
            }
            JOB A shared
            JOB B shared
            JOB C {
                universe = local
                executable = {folder}/step
                arguments = inline 0 $(colour)
            }
            JOB D order.sub
            JOB E many.sub
            JOB F n.sub
            INCLUDE more.dag
            VARS ALL_NODES colour="grey"
            VARS B colour="red"
            VARS D PREPEND early="before" shade="lost"
            VARS D APPEND late="after" tint="won"
            SCRIPT PRE ALL_NODES step all-pre 0 $JOB
            SCRIPT POST E step E-post 0 $RETURN $JOB_COUNT $SUCCESS $EXIT_CODE_COUNTS $JOB_ABORT_COUNT
            ENV SET GREETING=hello
            ENV GET PATH
        """,
        "more.dag": "JOB G n.sub\nPARENT F CHILD G\n",
        "order.sub": COMMANDS
        + "shade = file\ntint = file\nif defined early\nseen = early\nendif\n"
        + "if defined late\nseen = late\nendif\n"
        + "arguments = D 0 $(seen) $(shade) $(tint)\nqueue\n",
        "many.sub": COMMANDS + "arguments = E$(Process) 0\nqueue 3\n",
    },
    "throttles": {
        "main.dag": """
            JOB low n.sub
            JOB high n.sub
            JOB middle n.sub
            CATEGORY ALL_NODES one
            MAXJOBS one 1
            VARS ALL_NODES how="alone" more="one $(priority:0)"
            PRIORITY high 9
            PRIORITY middle 5
            PRIORITY low -1
        """
    },
    "splices": {
        "main.dag": """
            JOB top n.sub
            SPLICE S part.dag DIR inside
            SPLICE T pins.dag
            SPLICE U pins.dag
            PARENT top CHILD S
            PARENT S CHILD T
            CONNECT T U
            MAXJOBS +all 2
            RETRY ALL_NODES 1
        """,
        "inside/part.dag": """
            JOB a n.sub
            JOB b n.sub
            CATEGORY ALL_NODES +all
        """,
        "inside/n.sub": SUBMIT,
        "pins.dag": """
            JOB x n.sub
            JOB y n.sub
            VARS y how="2?"
            PIN_IN x 1
            PIN_IN y 2
            PIN_OUT x 1
            PIN_OUT y 2
        """,
    },
    "subdags": {
        "main.dag": """
            SUBDAG EXTERNAL inner made.dag DIR inside
            SCRIPT PRE inner ../step inner-pre copy source.dag made.dag
            SCRIPT POST inner ../step inner-post $RETURN
            JOB below n.sub
            PARENT inner CHILD below
        """,
        "inside/source.dag": 'JOB good n.sub\nJOB bad n.sub\nVARS bad how="5?"\n',
        "inside/n.sub": SUBMIT,
    },
    "abort": {
        "main.dag": """
            JOB long n.sub
            VARS long how="block"
            JOB trigger n.sub
            VARS trigger how="after-block" more="10"
            RETRY trigger 3
            ABORT-DAG-ON trigger 10 RETURN 2
            JOB below n.sub
            PARENT long CHILD below
        """
    },
    "early-success": {
        "main.dag": """
            JOB converged n.sub
            SCRIPT POST converged step converged-post 3
            ABORT-DAG-ON converged 3 RETURN 0
            JOB below n.sub
            PARENT converged CHILD below
        """
    },
    "final-forgives": {
        "main.dag": """
            JOB bad n.sub
            VARS bad how="1?"
            JOB good n.sub
            JOB below n.sub
            PARENT bad CHILD below
            FINAL last n.sub
            VARS last more="$(DAG_STATUS) $(FAILED_COUNT)"
            SCRIPT PRE last step last-pre 0 $DAG_STATUS $FAILED_COUNT $NODE_COUNT $DONE_COUNT $FUTILE_COUNT
        """
    },
    "final-fails": {
        "main.dag": """
            SERVICE watcher n.sub
            VARS watcher how="block"
            JOB good n.sub
            VARS good how="after-block" more="0"
            FINAL last n.sub
            VARS last how="1?"
        """
    },
    "always-post": {
        "main.dag": """
            CONFIG dagman.config
            JOB A n.sub
            SCRIPT PRE A step A-pre 2
            SCRIPT POST A step A-post 0 $RETURN $PRE_SCRIPT_RETURN
            JOB B held.sub
            SCRIPT HOLD B step B-hold copy n.sub blocked $JOB
            SCRIPT POST B step B-post after-block 0
        """,
        "held.sub": COMMANDS
        + "universe = local\narguments = B 0\n"
        + "on_exit_hold = NumHolds =?= undefined\nperiodic_release = true\nqueue\n",
        "dagman.config": "# A comment\nDAGMAN_ALWAYS_RUN_POST = True\n",
    },
}


def write_case(name, folder):
    files = {"n.sub": SUBMIT, **CASES[name]}
    files["main.dag"] = textwrap.dedent(files["main.dag"]) + "NODE_STATUS_FILE status 0\n"
    for file, text in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(textwrap.dedent(text).replace("{folder}", str(folder)))
    (folder / "step").write_text(STEP.format(folder=folder))
    (folder / "step").chmod(0o755)
