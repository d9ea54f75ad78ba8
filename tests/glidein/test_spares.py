"""Whatever a job has done to its folders, the next job finds them as good as new."""

import os
import subprocess
from pathlib import Path

import pytest

from glidein.sandbox import Sandbox
from glidein.spares import SpareFolders

LAUNCH = {"depth": 2, "directory": None}


@pytest.mark.parametrize(
    ("script", "is_passed_on"),
    [
        ("true", True),
        ("mkdir -p a/b; touch a/b/c .d; ln -s ../../../mine e; chmod 0 a/b a", True),
        ("touch ../beside", False),
        ("mkdir ../../above", False),
        ("chmod 777 .", False),
        ("chmod g+s ..", False),
        ("cd ..; rmdir work; ln -s ../../mine work", False),
        ("python3 -c \"import os; os.setxattr('.', 'user.a', b'b')\"", False),
    ],
)
def test_the_next_sandbox_is_clean(script, is_passed_on, tmp_path):
    (mine := tmp_path / "mine").mkdir(0o700)
    (mine / "file").touch()
    spares, first, second = SpareFolders(), *(Sandbox(LAUNCH, f"{tmp_path}/{name}") for name in "ab")
    first.make(spares)
    subprocess.run(script, shell=True, cwd=first.work, check=True)
    first.clean(spares)
    assert bool(spares) == is_passed_on
    second.make(spares)
    assert not spares and sorted(os.listdir(tmp_path)) == ["b", "mine"]
    folders = sorted(Path(second.top).rglob("*"))
    assert folders == [tmp_path / "b/_", tmp_path / "b/_/work"]
    assert all(path.lstat().st_mode == 0o40700 and not os.listxattr(path) for path in folders)
    second.clean(spares)
    spares.clear()
    assert sorted(tmp_path.rglob("*")) == [mine, mine / "file"]
