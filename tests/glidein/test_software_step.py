"""The `software` step on a node, with a kit whose installer is a fake."""

import os
import platform
import subprocess
from importlib import resources

import pytest

from glidein import plan, planscript
from glidein.software import FOLDER, MISSING, Software

INSTALLER = """
[ "$1" = environment ] || exit 0
echo installed >>"$TALLY"
mkdir -p env/bin env/etc/conda/activate.d && cp kit/activate.sh . && true >variables.sh
echo 'names=("it'"'"'s" $HOME); export HOOKED="${names[0]}
two lines"' >env/etc/conda/activate.d/hook.sh
printf '#!/bin/sh\\necho "$HOOKED"' >env/bin/tool && chmod +x env/bin/tool
"""


class Node:
    def __init__(self, folder):
        self.folder, self.runs = folder, 0
        self.env = {"PATH": os.defpath, "TALLY": str(folder / "tally"), "TMPDIR": str(folder / "tmp")}

    def start(self, kit=True, **fields):
        """Starts both steps of one job, whose PATH lacks the environment."""
        self.runs += 1
        (run := self.folder / f"run {self.runs}").mkdir()
        (given := run / "work" / FOLDER / "kit").mkdir(parents=True)
        if kit:
            (given / "install.sh").write_text(INSTALLER)
            (given / "activate.sh").write_text(
                (resources.files("gridmanager.software") / "activate.sh").read_text()
            )
        else:
            given.rmdir()
        software = Software(
            key="abc",
            machine=platform.machine(),
            store="",
            scratch="",
            shared=False,
            packages=[],
            layer="",
            private=False,
        )
        launch = plan.bare_launch("tool", {}) | {"stdout": True, "env": {"PATH": "/nowhere"}}
        (run / "script").write_text(planscript.script(launch | {"software": software | fields}, "&1", "&2"))
        steps = 'sh script software "$PWD" "$PWD/work" && exec sh script start "$PWD" "$PWD/work"'
        return subprocess.Popen(["sh", "-c", steps], cwd=run, env=self.env, stdout=subprocess.PIPE, text=True)

    def run(self, **options):
        process = self.start(**options)
        return process.communicate()[0], process.returncode

    @property
    def installs(self):
        return len((self.folder / "tally").read_text().split())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


SAID = ("it's\ntwo lines\n", 0)


def test_jobs_that_start_together_share_one_install(node):
    started = [node.start() for _ in range(8)]
    assert [(process.communicate()[0], process.returncode) for process in started] == [SAID] * 8
    assert (node.run(kit=False), node.installs) == (SAID, 1)

    next(node.folder.glob("tmp/*/abc/env/bin/tool")).unlink()
    assert node.run(kit=False) == ("", MISSING)
    assert (node.run(), node.installs) == (SAID, 2)


def test_it_passes_over_a_place_with_no_room_or_that_is_a_link(node):
    (tools := node.folder / "bin").mkdir()
    (tools / "df").write_text(
        "#!/bin/sh\necho; case $2 in */full/*) echo a 0 0 1 ;; *) echo a 0 0 999999 ;; esac"
    )
    (tools / "df").chmod(0o755)
    node.env |= {"PATH": f"{tools}:{os.defpath}", "PLACE": str(node.folder)}
    assert node.run(scratch="$PLACE/full") == SAID
    (base,) = node.folder.glob("tmp/*")
    assert (base / "abc").exists() and not list(node.folder.glob("full/*/abc"))

    (node.folder / "linked").mkdir()
    (node.folder / "linked" / base.name).symlink_to(node.folder / "full" / base.name)
    assert node.run(scratch="$PLACE/linked", key="def") == SAID
    assert (base / "def").exists()


def test_what_several_nodes_need_goes_beside_the_sandbox(node):
    assert node.run(shared=True) == SAID
    assert list(node.folder.glob("run 1/*/abc")) and not (node.folder / "tmp").exists()


def test_another_processor_is_refused(node):
    assert node.run(machine="vax") == ("", 1)
