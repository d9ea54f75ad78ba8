"""The way to another node. This `ssh` is a fake, which hands its command to a login shell as sshd does."""

import subprocess
import sys

import pytest

from backends.batch.terminals import _on_node
from backends.dialects.process import Processes
from glidein import attach


@pytest.mark.parametrize("login_shell", ["sh", "tcsh"])
@pytest.mark.parametrize(
    ("python", "answer"), [(sys.executable, "@grid ready"), ("~/absent", "has no Python")]
)
def test_the_agent_starts_through_any_login_shell(tmp_path, login_shell, python, answer):
    (ssh := tmp_path / "ssh").write_text(f'#!/bin/sh\nshift 5; echo "at $1"; exec {login_shell} -c "$2"\n')
    ssh.chmod(0o755)
    wanted = attach.Attach(job="1.0", term="", size=(0, 0), interactive=False)
    command = Processes().enter("1", "far-node", _on_node([python]))
    with subprocess.Popen(
        ["sh", "-c", command],
        env={"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as agent:
        said, _ = agent.communicate(attach.first_line(wanted, str(tmp_path), str(tmp_path), ""))
    assert said.startswith(b"at far-node\n") and answer.encode() in said
