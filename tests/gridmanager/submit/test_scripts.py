"""Batch scripts as submit commands. tests/e2e/test_batch_scripts.py has the real schedulers."""

import random

import msgspec
import pytest

from gridmanager.jobs.script import Script
from gridmanager.submit import Description, ScriptCall, SubmitError, command_ad, dry_run, reread, revise


class Submitted:
    def __init__(self, folder, text, overrides=(), environ=None, **call):
        data = text if isinstance(text, bytes) else f"#!/bin/bash\n{text}\n".encode()
        (folder / "job.sh").write_bytes(data)
        self.description = Description.read(
            "job.sh", overrides, directory=folder, environ=environ or {}, call=ScriptCall(**call)
        )
        self.jobs = list(dry_run(self.description))
        self.ad = self.jobs[0]["ad"]
        self.script = msgspec.json.decode(self.ad["GridScript"], type=Script)
        self.words = [word for wording in self.script.wordings for word in wording.words]
        self.said = "\n".join([*self.description.warnings, *self.description.notes])


@pytest.fixture
def submit(tmp_path):
    return lambda *arguments, **options: Submitted(tmp_path, *arguments, **options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#SBATCH --partiton=gpu", "line 2: sbatch has no option --partiton; did you mean --partition"),
        ("#SBATCH -Z", "no option -Z"),
        ("#SBATCH --mem = 4G", "no spaces around its ="),
        ("#SBATCH --mem=1.5G", "only whole numbers"),
        ("#SBATCH --mem=lots", "is not a size"),
        ("#SBATCH --mem=1G\n#SBATCH --mem-per-cpu=1G", "line 3: sbatch refuses --mem-per-cpu beside --mem"),
        ("#SBATCH --time=2h", "is not a time"),
        ("#SBATCH -time=10", "is not a time"),
        ("#SBATCH --ntasks=$N", "expands no variables"),
        ("#SBATCH --gpu=1", "could be any of"),
        ("#SBATCH --job-name=my job", "'job' is not an option"),
        ("#SBATCH --job-name='open", "quote in this directive is not closed"),
        ("#SBATCH \N{EN DASH}time=10", "typographic dash"),
        ("#SBATCH --array=9-1", "runs backwards"),
        ("#SBATCH --array=1-$N", "is not an array"),
        ("#SBATCH --array=0-999999999", "over the limit"),
        ("#SBATCH --hold=yes", "takes no value"),
        ("#SBATCH --time", "lacks its value"),
        ("#SBATCH -n 1\n#SBATCH hetjob\n#SBATCH -n 2", "heterogeneous"),
        ("#SBATCH --chdir=absent", "no folder 'absent'"),
        ("#SBATCH --chdir=..", "not in this folder"),
        ("#SBATCH -w n[1-999999]", "more than 10,000 nodes"),
        ("#PBS -l walltime=long", "line 2: -l: 'long' is not a time"),
        ("#PBS -I", "not supported"),
        ("#$ -pe smp", "lacks its value"),
        ("#BSUB -w 'numdone(1, >3)'", "only done, ended"),
        ("trap 'sbatch $0' USR1", "line 2: it runs sbatch"),
        ('next=$(sbatch --parsable "$0")', "it runs sbatch"),
        ("if [ ! -e done ]; then /usr/bin/sbatch job.sh; fi", "it runs sbatch"),
        ("#$ -cwd\nqsub job.sh", "it runs qsub"),
        ("cat <<E\nusage\nE\nsbatch $0", "line 5: it runs sbatch"),
        ("cat <<E\nqueued $(sbatch $0)\nE", "it runs sbatch"),
        ("cat <<E | sh\nsbatch $0\nE", "it runs sbatch"),
        ('echo "two\nlines"; sbatch $0', "it runs sbatch"),
        ("echo 1 >../results/y", "line 2: it uses '../results/y'"),
        ("./fit --out=../a; cd ../..", "with project_dir=../.. "),
        ("cd $SCRATCH; cp out ${SLURM_SUBMIT_DIR}/../out", "it uses '../out'"),
        ("cd run; cat ../../data", "it uses '../data'"),
        ("scontrol requeue ${SLURM_ARRAY_JOB_ID}_1", "array's id"),
        (b"#!/bin/bash\r\n#SBATCH -n 1\r\ntrue\r\n", "Windows line ends"),
        (b"\xef\xbb\xbf#!/bin/bash\n#SBATCH -n 1\n", "byte-order mark"),
        (b"#$ -cwd\r\ntrue\r\n", "Windows line ends"),
        (b"#SBATCH -n 1\ntrue\n", "first line must name an interpreter"),
        (b"#!/bin/sh\n#SBATCH -J caf\xe9\n", "not UTF-8"),
    ],
)
def test_a_mistake_is_named(submit, text, cause):
    with pytest.raises(SubmitError) as error:
        submit(text)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("set -e\n#SBATCH -c 4", "line 3: as by its scheduler, directives after the first command (line 2)"),
        ("  #SBATCH -c 4", "indented"),
        ("#SBATCH -n 1\n#PBS -l ncpus=4", "#PBS lines are ignored"),
        ("#SBATCH -o $HOME/log", "no variable is expanded"),
        ("#SBATCH --export=PATH,HOME=/home/here", "HOME stays behind"),
        (
            "#SBATCH -o /scratch/%u/logs/%j.out",
            "what the job writes in /scratch/$USER/logs stays at the site",
        ),
        ("cd $SCRATCH/run_$1", "what the job writes in $SCRATCH stays at the site"),
    ],
)
def test_nothing_is_dropped_without_a_word(submit, text, said):
    submitted = submit(text, environ={"PATH": "/bin", "HOME": "/home/here"})
    assert said in submitted.said
    assert submitted.ad["RequestCpus"] == 1 and submitted.jobs[0]["env"] == {}


def test_variables_that_stay_behind_are_named(submit, tmp_path):
    (tmp_path / "fit.py").write_text("import os\nos.environ['KEY']\n")
    text = "#SBATCH --export=ALL,SENT\nOWN=1; RATE=${RATE:-1}\n"
    text += "for N in 1; do python fit.py $OWN $N $SENT $HOME; done"
    submitted = submit(
        text, environ=dict.fromkeys(("OWN", "N", "RATE", "SENT", "HOME", "KEY", "UNREAD"), "x")
    )
    assert "it reads RATE, KEY, which" in submitted.said
    assert submitted.jobs[0]["env"] == {"SENT": "x"} and "SENT" not in submitted.ad["Environment"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("#SBATCH -n 4 --gres=gpu:2 --mail-type=END --requeue\necho $SLURM_NTASKS $SLURM_ARRAY_TASK_ID", ""),
        ("# srun would do too\necho 'no $SLURM' ${TMPDIR:-/tmp} >my-srun.log", ""),
        ('echo "queue it with sbatch_all; then wait"', ""),
        ("usage() { cat >&2 <<-'E'\n\tsbatch job.sh ../data\n\tE\n}", ""),
        ('usage() { echo "Usage:\n  sbatch job.sh\n  sbatch job.sh N"; }', ""),
        ("cd build; cmake ../; cd ..; ln -s ../a run/a; echo ../a {1..3}; cd $D; cat ../a; cd ..", ""),
        ("#SBATCH --gres=gpu:a100", "has --gres=gpu:a100"),
        ("#SBATCH --gres=gpu:1,tmpspace:10G", "has --gres="),
        ("#SBATCH --x11-site-option all", "has --x11-site-option=all"),
        ("#SBATCH -n 8 --ntasks-per-node=4", "asks for several nodes"),
        ("mkdir run$SLURM_JOBID", "reads SLURM_JOBID"),
        ('launch="srun -u"', "runs srun"),
        ("sbatch --wait part.sh", "runs sbatch"),
        ("python ./tools/fit.py", "tools/fit.py, line 1, reads SLURM_JOB_NODELIST"),
        ("cp tools/fit.py saved.py", ""),
        ("#PBS -l nodes=1:ppn=4\ncd $PBS_O_WORKDIR", ""),
        ("#PBS -l select=1:ncpus=4:model=rome", "has -l select="),
        ("#PBS -N a\ncd $TMPDIR", "reads TMPDIR"),
        ("#$ -l h_rt=60\necho $JOB_ID", "reads JOB_ID"),
        ("#BSUB -M 4GB -R span[hosts=1]", ""),
        ("#BSUB -M 4000", "has -M 4000"),
    ],
)
def test_only_what_is_particular_keeps_it_to_its_scheduler(submit, tmp_path, text, why):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/fit.py").write_text("nodes = os.getenv('SLURM_JOB_NODELIST')\n")
    bound = submit(text).script.bound
    assert why in bound and bool(bound) == bool(why)


def test_the_modules_and_paths_that_it_names(submit, tmp_path):
    script = submit(
        f"""#SBATCH -i /data/in.txt
        module purge && module -q load gcc/13 \\
            openmpi $EXTRA 2>/dev/null  # module load old
        WORK=here; cd $WORK/a; cp x /tmp/y /dev/null {tmp_path}/z
        /opt/tool/bin/fit --db=/projects/$USER/db_*.h5 https://example.org/page | sed 's/a/b/' >~/out""",
        arguments=["/archive/set"],
    ).script
    assert script.modules == (("purge",), ("load", "gcc/13"), ("load", "openmpi"))
    assert set(script.paths) == {
        "/data/in.txt",
        "/opt/tool/bin/fit",
        "/projects/$USER",
        "~/out",
        "/archive/set",
    }
    assert script.folders == (str(tmp_path),)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "#SBATCH -HN2 -n8 -c2 --mem-per-cpu=1g -G4",
            {"MinHosts": 2, "RequestCpus": 8, "RequestMemory": 8192},
        ),
        (
            "#SBATCH --mail-type=FAIL --mail-user=a@example.org",
            {"JobNotification": 3, "NotifyUser": "a@example.org"},
        ),
        ("#SBATCH -d afterok:4:5 --comment 'for the paper'", {"JobDescription": "for the paper"}),
        ("#SBATCH -o %N.%x -J '$(a) $$(b)'", {"Out": "$$(Site).$(a) $$(DOLLARDOLLAR)(b)"}),
        (
            "#PBS -N fit -q long -A grant -l select=2:ncpus=8:mem=4gb:ngpus=1,walltime=90:00",
            {"BatchQueue": "long", "BatchProject": "grant", "MinHosts": 2, "RequestCpus": 8, "RequestGPUs": 1}
            | {"RequestMemory": 4096, "BatchRuntime": 5400, "Out": "fit.o1", "Err": "fit.e1"},
        ),
        ("#PBS -l pmem=1gb,nodes=1:ppn=3 -t 5-6%1 -o log", {"RequestMemory": 3072, "Out": "log-5"}),
        ("#PBS -J 0-4:2 -j oe -o host:logs/^array_index^", {"Out": "logs/0", "Err": "logs/0"}),
        ("#PBS -j eo -N a", {"Out": "a.e1", "Err": "a.e1"}),
        (
            "#PBS -W depend=afterokarray:12[].server,afterany:7.pbs01",
            {"GridDependency": "afterok:12,afterany:7"},
        ),
        (
            "#$ -l h_vmem=2G -pe smp 4-8 -P lab",
            {"RequestCpus": 4, "RequestMemory": 8192, "BatchProject": "lab"},
        ),
        ("#$ -hold_jid 4,prep*", {"GridDependency": "afterany:4:name=prep*"}),
        (
            '#BSUB -J "fit[2-6:2]%2" -n 8 -R "span[ptile=4]" -W 1:30 -gpu num=2 -oo %J.%I -R rusage[mem=2GB]',
            {"JobBatchName": "fit", "MinHosts": 2, "RequestCpus": 4, "BatchRuntime": 5400, "RequestGPUs": 2}
            | {"RequestMemory": 2048, "JobMaterializeLimit": 2, "Out": "1.2", "Err": "1.2"},
        ),
        ("#BSUB -w 'done(4) && ended(\"prep\")'", {"GridDependency": "afterok:4,afterany:name=prep"}),
    ],
)
def test_directives_become_attributes(submit, text, expected):
    ad = submit(text).ad
    assert {name: ad.get(name) for name in expected} == expected


def test_sbatchs_variables_lie_between_the_script_and_the_command_line(submit):
    environ = {"SBATCH_ACCOUNT": "shell", "SBATCH_PARTITION": "shell"}
    ad = submit("#SBATCH -A script -p script -J script", environ=environ, options=["-p", "typed"]).ad
    assert (ad["JobBatchName"], ad["BatchProject"], ad["BatchQueue"]) == ("script", "shell", "typed")


def test_a_word_for_the_script_is_not_taken_for_a_command(submit):
    with pytest.raises(SubmitError, match="goes after --"):
        submit("true", ["rate=0.1"])


def test_any_text_reaches_the_job_as_it_is(submit):
    chance = random.Random(1)
    pieces = [
        "$(Process)",
        "$$(Name)",
        '"',
        "'",
        "\\",
        " ",
        "#",
        "%j",
        ",",
        ";",
        "é",
        "a",
        "=",
        "\\u0024",
        "$",
    ]
    for _ in range(100):
        text = "x" + "".join(chance.choices(pieces, k=4)) + "x"
        submitted = submit("true", arguments=[text, ""], options=[f"--wckey={text}"])
        assert (submitted.jobs[0]["argv"], submitted.words) == ([text, ""], [f"--wckey={text}"])


def test_an_edit_keeps_the_arguments_and_options(submit):
    submitted = submit("true", arguments=["one"], options=["--array=3-4"])
    edits = revise(submitted.description.record(), 1, {1: {}}, ["arguments=$(arguments)"], False)
    assert edits[1]["Arguments"] == "one"


def test_a_path_above_the_folder_needs_a_project_dir(submit, tmp_path):
    with pytest.raises(SubmitError, match=r"the command line: it uses '\.\./out'"):
        submit("true", arguments=["../out"])
    (tmp_path / "fit.py").write_text("table.to_csv('../fit.csv')\n")
    with pytest.raises(SubmitError, match=r"fit\.py, line 1: it uses '\.\./fit\.csv'"):
        submit("python fit.py")
    submit("cd run; python $SLURM_SUBMIT_DIR/fit.py")
    assert submit("cd ..", ["project_dir=."], arguments=["../out"]).ad["ProjectDir"] == str(tmp_path)


def test_a_retry_reads_the_directives_again(submit, tmp_path):
    first = "#SBATCH -a 1-2 --mem=1G -t 5 --tiem=9"
    record = submit(first).description.record()

    def changes(text, ad):
        (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{text}\n")
        return reread(record, 1, {1: ad})[1]

    assert changes(first, {}) == {}
    edits = changes("#SBATCH -a 1-2 --mem=3G -t 7", {"GridOverrides": '["batch_runtime=1h"]'})
    assert (
        edits["RequestMemory"] == 3072 and "BatchRuntime" not in edits and "tiem" not in edits["GridScript"]
    )
    assert changes(first, edits)["RequestMemory"] == 1024
    with pytest.raises(SubmitError, match="array has changed"):
        changes("#SBATCH -a 3-4", {})


class TestAsAnExecutable:
    @pytest.fixture(autouse=True)
    def files(self, tmp_path, monkeypatch):
        (tmp_path / "a.sh").write_text("#!/bin/sh\n#SBATCH -c 4 --mem=1G -o a.log\n")
        (tmp_path / "array.sh").write_text("#!/bin/sh\n#SBATCH -a 5-7\n")
        (tmp_path / "plain.sh").write_text("#!/bin/sh\n")
        monkeypatch.chdir(tmp_path)

    def ads(self, text, *names):
        jobs = dry_run(Description.parse(text, source="job.sub"))
        return [tuple(job["ad"].get(name) for name in names) for job in jobs]

    def test_its_directives_fill_in_for_its_own_jobs(self):
        text = "executable = a.sh\nrequest_memory = 5\nqueue\nexecutable = plain.sh\nqueue"
        assert self.ads(text, "RequestCpus", "RequestMemory", "Out") == [(4, 5, "a.log"), (1, 5, "/dev/null")]

    @pytest.mark.parametrize("count", ["", "3"])
    def test_its_array_is_queued(self, count):
        assert self.ads(f"executable = array.sh\nqueue {count}", "ArrayTaskId") == [(5,), (6,), (7,)]

    def test_directives_that_would_be_lost_are_refused(self):
        with pytest.raises(SubmitError, match="array of 3 tasks"):
            self.ads("executable = array.sh\nqueue x in a b")
        with pytest.raises(SubmitError, match="#SBATCH lines"):
            self.ads("executable = $(x).sh\nqueue x in plain a")
        with pytest.raises(SubmitError, match="#SBATCH lines"):
            command_ad(["./a.sh"])
