"""`snakemake --executor grid`, with real Snakemake on real Slurm."""

import shutil
import signal
import subprocess
import sys

import pytest

from tests.e2e.pool_user import Site
from tests.e2e.tool_user import equipped_site, example, installed, run
from tests.researcher import until

pytestmark = pytest.mark.testbed

SNAKEMAKE = ("-m", "snakemake", "--scheduler", "greedy")
ON_THE_GRID = (*SNAKEMAKE, "--executor", "grid", "--jobs", "9")
THERE = ("--grid-site", "north", "--grid-software", "none")
FAILING = """
rule fails:
    output: "half.txt"
    log: "logs/fails.log"
    shell: "echo half > {output}; echo no luck > {log}; exit 3"
"""


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".snakemake" not in path.parts)
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode & 0o300) for path in paths}


def run_both(grid, *arguments, code=0):
    """Returns what the run on the grid printed, once it has left the same files as a local one."""
    local = shutil.copytree(grid.folder, grid.root / "local", dirs_exist_ok=True)
    run(grid, *SNAKEMAKE, *arguments, "--cores", "2", folder=local, code=code)
    done = run(grid, *ON_THE_GRID, *arguments, *THERE, code=code)
    assert files(grid.folder) == files(local)
    return done.stderr


def by_rule(grid):
    return {ad["JobBatchName"]: ad for ad in grid.jobs()}


def test_the_guides_workflow_with_a_failing_rule_gives_the_local_files(grid, slurm):
    equipped_site(grid, slurm)
    grid.write("Snakefile", example("snakemake") + FAILING)
    grid.write("words.txt", "grid a,b=c")
    said = run_both(grid, "total", "fails", "--keep-going", code=1)
    assert grid.read("total.txt") == "6\n5\n" and grid.read("logs/fails.log") == "no luck\n"
    measure, fails = (by_rule(grid)[name] for name in ("measure", "fails"))
    assert (measure["RequestCpus"], measure["RequestMemory"], measure["BatchRuntime"]) == (2, 477, 600)
    assert f"Grid job {fails['ClusterId']}.0 exited 1" in said and len(grid.jobs()) == 5


FEATURES = """
configfile: "config.yaml"
envvars: "LAB_TOKEN"
include: "rules/more.smk"
NAMES = sorted(glob_wildcards("raw/{name}.bin").name)
LABEL = open("label.tsv").read().strip()

rule all:
    input: "sizes.txt", "piped.txt", "script.txt", "linked.txt", "second.txt", "kept", "chosen.txt"

rule size:
    input: "raw/{name}.bin"
    output: temp("size/{name}")
    shell: "wc -c < {input:q} > {output:q}"

rule sizes:
    input: expand("size/{name}", name=NAMES)
    output: protected("sizes.txt")
    run:
        with open(output[0], "w") as file:
            print(LABEL, config["a"], config["bb"], os.environ["LAB_TOKEN"], file=file)
            file.writelines(open(path).read() for path in input)

rule source:
    output: pipe("pipe")
    shell: "echo through > {output}"

rule sink:
    input: "pipe"
    output: "piped.txt"
    shell: "cat {input} > {output}"

rule linked:
    input: "piped.txt"
    output: "linked.txt"
    shell: "ln -s {input} {output}"

rule second:
    output: "second.txt"
    retries: 1
    threads: workflow.cores * 0 + 2
    resources: mem_mib=lambda wildcards, attempt: 300 * attempt, grid_priority=7
    shell: "[ {resources.mem_mib} = 600 ]; echo {threads} > {output}"

rule kept:
    output: protected(directory("kept"))
    shell: "mkdir -p {output}/deep; echo 1 > {output}/deep/a; chmod +x {output}/deep/a"

checkpoint choose:
    input: "raw/one.bin"
    output: "choice"
    shell: "echo piped.txt > {output}"

rule chosen:
    input: lambda wildcards: open(checkpoints.choose.get().output[0]).read().strip()
    output: "chosen.txt", "../beside.txt"
    shell: "cp {input} {output[0]}; cp {input} {output[1]}"
"""
MORE = """
rule script:
    input: workflow.source_path("note.txt")
    output: "script.txt"
    script: "../scripts/make.py"
"""


@pytest.mark.soak
def test_what_workflows_use(grid, slurm):
    equipped_site(grid, slurm)
    grid.env["LAB_TOKEN"] = "it's a secret"
    grid.write("workflow/Snakefile", FEATURES)
    grid.write("workflow/rules/more.smk", MORE)
    grid.write("workflow/rules/note.txt", "a note")
    grid.write(
        "workflow/scripts/make.py", "import shutil\nshutil.copy(snakemake.input[0], snakemake.output[0])"
    )
    grid.write("config.yaml", "a: 1\nbb: 2")
    grid.write("label.tsv", "label")
    grid.write("kept/stale", "of an earlier run")
    for name in ("one", "it's $two; é"):
        grid.write(f"raw/{name}.bin", "x" * ((2 << 20) + len(name)))
    run_both(grid, "--config", "bb=3 $HOME", "--forceall", "--cores", "2")
    assert "secret" not in str(grid.jobs()) and by_rule(grid)["second"]["JobPrio"] == 7
    assert (
        "Nothing to be done"
        in run(grid, *ON_THE_GRID, "--config", "bb=3 $HOME", "--cores", "2", *THERE).stderr
    )


ELSEWHERE = """
configfile: "config.yaml"
{}
rule last:
    input: "middle"
    output: update("last")
    group: "pair"
    shell: "cat {{input}} >> {{output}}; [ $(wc -l < {{output}}) -lt 3 ]"

rule middle:
    output: temp("middle")
    group: "pair"
    shell: "echo {{config[a]}} {{config[b]}} > {{output}}"
"""


@pytest.mark.soak
@pytest.mark.parametrize("by", ["option", "directive"])
def test_a_group_updates_a_file_in_another_folder(grid, slurm, by):
    equipped_site(grid, slurm)
    work = grid.root / "elsewhere"
    grid.write("Snakefile", ELSEWHERE.format(f'workdir: "{work}"' * (by == "directive")))
    grid.write(work / "config.yaml" if by == "option" else "config.yaml", "a: 1")
    grid.write(work / "last", "old\n")
    options = ["--configfile", grid.write("more.yaml", "b: 2"), *["--directory", work] * (by == "option")]
    for code in (0, 1):
        run(grid, *ON_THE_GRID, *options, "--forceall", *THERE, code=code)
        assert grid.read(work / "last") == "old\n1 2\n" and not (work / "middle").exists()
    assert len(grid.jobs()) == 2


LOOKS = """
from pathlib import Path
rule look:
    output: "seen"
    params: os.path.exists("big.bin"), Path("big.bin").is_file(), os.path.exists("none.bin")
    shell: "echo {params} > {output}"
"""


@pytest.mark.soak
def test_a_workflow_sees_that_a_file_which_stays_at_home_is_there(grid, slurm):
    equipped_site(grid, slurm)
    grid.write("Snakefile", LOOKS)
    grid.write("big.bin", "x" * (2 << 20))
    run_both(grid)
    assert grid.read("seen") == "True True False\n"


@pytest.mark.soak
def test_notemp_brings_a_groups_temporary_file_home(grid, slurm):
    equipped_site(grid, slurm)
    grid.write("Snakefile", ELSEWHERE.format(""))
    grid.write("config.yaml", "a: 1\nb: 2")
    run_both(grid, "--notemp")
    assert grid.read("middle") == "1 2\n" and len(grid.jobs()) == 1


TROUBLE = """
rule differs:
    input: ["large"] if os.path.exists("large") else []
    output: "differs"
    shell: "touch {output}"

rule hidden:
    input: ["Snakefile"] if os.access("large", os.R_OK) else []
    output: "hidden"
    shell: "touch {output}"

rule undeclared:
    output: "undeclared"
    shell: "cat large > {output}"

rule absolute:
    output: "%s"
    shell: "touch {output}"

rule hungry:
    output: "hungry"
    log: "hungry.log"
    resources:
        mem_mib=lambda wildcards, attempt: 300 * attempt**2,
        grid_requirements="TARGET.Glidein =!= undefined"
    run:
        print("eating", file=open(log[0], "w"), flush=True)
        held = b"x" * (500 << 20)
        shell("sleep 8; touch {output}")

rule endless:
    output: "endless"
    shell: "sleep 999"
"""


@pytest.mark.soak
def test_trouble_is_named_and_ctrl_c_removes_the_jobs(grid, slurm):
    north = equipped_site(grid, slurm)
    grid.write("Snakefile", TROUBLE % (grid.root / "outside"))
    grid.write("large", "x" * (2 << 20))
    run(grid, *ON_THE_GRID, "differs", "hidden", "undeclared", "--keep-going", *THERE, code=1)
    assert [name for name in ("differs", "hidden", "undeclared") if (grid.folder / name).exists()] == [
        "differs"
    ]
    assert "other inputs at the site" in grid("logs", by_rule(grid)["hidden"]["ClusterId"]).stdout
    for words, message in [
        (["absolute"], "is an absolute path"),
        (["endless", "--grid-commands", "request_memry=1"], "request_memory"),
        (["endless", "--grid-commands", "output=x"], "output cannot be set"),
    ]:
        said = run(grid, *ON_THE_GRID, *words, *THERE, code=1).stderr
        assert message in said and "Traceback" not in said

    command = [sys.executable, *ON_THE_GRID, "endless", *THERE]
    with subprocess.Popen(command, cwd=grid.folder, env=grid.env, preexec_fn=_heed_ctrl_c) as snakemake:
        id = until(lambda: by_rule(grid).get("endless"))["ClusterId"]
        grid.await_state(id, "running")
        snakemake.send_signal(signal.SIGINT)
    grid.await_state(id, "removed")

    north.start("--cpus", 1, "--memory", "1500M")
    said = run(grid, *ON_THE_GRID, "hungry", *THERE, code=1)
    assert "was held" in said.stderr and grid.read("hungry.log") == "eating\n"
    run(grid, *ON_THE_GRID, "hungry", "--retries", "1", *THERE)
    assert not (grid.folder / "unfinished").exists()
    grid("glidein", "stop")


def _heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.soak
def test_the_guides_example_at_a_site_that_has_nothing(grid, offline_slurm, tmp_path):
    python = installed(tmp_path, extra="snakemake")
    Site(grid, "north", offline_slurm)
    grid.write("Snakefile", example("snakemake"))
    grid.write("words.txt", "grid manager")
    run(grid, "-m", "snakemake", "--executor", "grid", "--jobs", "100", python=python)
    assert grid.read("total.txt") == "5\n8\n" and all("north" in ad["AssignedSite"] for ad in grid.jobs())
