import os
import subprocess
from types import SimpleNamespace

from gridmanager.pool.factory import Factory


def test_an_earlier_managers_startd_is_known_wherever_the_clock_has_gone():
    """The first release stored its time of creation, which is wrong once WSL2 has slept."""
    factory, pipes = SimpleNamespace(_children=[]), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", "echo; read _", "pool/local0a1b2c/join.json"], **pipes) as startd:
        startd.stdout.readline()
        glidein = SimpleNamespace(name="local0a1b2c", process=(startd.pid, 0.0))
        assert Factory.is_running(factory, glidein)
    assert not Factory.is_running(factory, glidein)
    glidein.process = (os.getpid(),)  # as if its id had been used again
    assert not Factory.is_running(factory, glidein)
