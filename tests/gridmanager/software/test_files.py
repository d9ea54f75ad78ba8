"""What is read from software files, and which of a package's files a platform gets. No index is asked."""

import sys

import pytest

from classads import ClassAd
from gridmanager.errors import UserError
from gridmanager.jobs import matching
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.software.model import File, Platform, PypiPackage
from gridmanager.software.passwords import Passwords, hidden
from gridmanager.software.pypi import files_for
from gridmanager.software.spec import Spec
from gridmanager.submit import Description, dry_run

OWN = f"3.{sys.version_info.minor}.*"


def spec(folder, name, **files):
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Spec.of(str(folder / name))


@pytest.mark.parametrize(
    ("files", "python"),
    [
        ({}, OWN),
        ({".python-version": "# ours\n3.10\n"}, "3.10.*"),
        ({".python-version": "my-pyenv-environment\n"}, OWN),
        ({"pyproject.toml": 'project.requires-python = ">=3.8"'}, f"{OWN},>=3.8"),
        ({"pyproject.toml": 'project.requires-python = ">=3.8,<3.10"'}, "3.9.*,<3.10,>=3.8"),
    ],
)
def test_the_choice_of_python(tmp_path, files, python):
    assert spec(tmp_path, "requirements.txt", **files, **{"requirements.txt": "numpy"}).python == python


def test_included_files_and_their_indexes_are_found_as_windows_saves_them(tmp_path):
    files = {
        "setup.py": "",
        "requirements/all.txt": "-r base.txt\r\n-e .[gpu]  # ours\r\n".encode("utf-16"),
        "requirements/base.txt": "--index-url=https://x/simple\r\n-r all.txt\r\n".encode("utf-8-sig"),
    }
    found = spec(tmp_path, "requirements/all.txt", **files)
    assert (found.folder, found.index_options) == (str(tmp_path), ["--index-url https://x/simple"])
    assert str(tmp_path / "requirements/base.txt") in found.read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dependencies: [a\n", "not YAML"),
        ("name: x", "no list of `dependencies`"),
        ("dependencies: [{npm: [a]}]", "under `dependencies`"),
        ("dependencies: [a]\nvariables: {'a b': c}", "`variables`"),
    ],
)
def test_a_wrong_environment_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        spec(tmp_path, "environment.yml", **{"environment.yml": text})


def test_a_password_goes_back_only_to_its_own_server(tmp_path, monkeypatch):
    token = "ab-0123456789abcdef"
    monkeypatch.setenv("SECRET", "s3")
    monkeypatch.setenv("UV_INDEX_OUR_LAB_PASSWORD", "p@ss")
    (text := tmp_path / "requirements.txt").write_text(
        f"-i https://a:${{SECRET}}@one/a/\n-f https://b:x@one/b/\nhttps://conda/t/{token}/lab"
    )
    (toml := tmp_path / "uv.toml").write_text('[[index]]\nname = "our-lab"\nurl = "https://lab/simple"')
    passwords = Passwords([str(text), str(toml)])
    for url in (
        "https://a:s3@one/a/x.whl",
        "https://b:x@one/b/x.whl",
        f"https://conda/t/{token}/lab/noarch/x.conda",
        "https://:p%40ss@lab/files/x.whl",
    ):
        assert hidden(url) != url == passwords.restored(hidden(url))
    for url in ("https://other/a/x.whl", "http://one/a/x.whl", "https://one:444/a/x.whl"):
        assert passwords.restored(url) == url
    assert hidden("ssh://git@host/repository") == "ssh://git@host/repository"


WHEELS = ("manylinux2014_x86_64", "manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "macosx_11_0_arm64")


@pytest.mark.parametrize(
    ("platform", "ending"),
    [
        (Platform("Linux", (2, 17), "x86_64"), "manylinux2014_x86_64.whl"),
        (Platform("Linux", (2, 36), "x86_64"), "manylinux_2_28_x86_64.whl"),
        (Platform("Linux", (2, 28), "aarch64"), "manylinux_2_28_aarch64.whl"),
        (Platform("Linux", (2, 17), "aarch64"), ".tar.gz"),
        (Platform("Darwin", (13, 0), "arm64"), "macosx_11_0_arm64.whl"),
    ],
)
def test_a_platform_gets_the_best_file_that_it_can_load(platform, ending):
    wheels = [File(f"a-1-cp39-abi3-{tag}.whl", "") for tag in WHEELS]
    packages = [
        PypiPackage("a", "1", "", wheels, File("a-1.tar.gz", "")),
        PypiPackage("b", "1", "sys_platform == 'win32' or python_version < '3.12'", [], None),
    ]
    (file,) = files_for(packages, "3.12.1", platform)
    assert file.name.endswith(ending)
    with pytest.raises(UserError, match="b 1 has no source, and no wheel for Python"):
        files_for(packages, "3.11.1", platform)


@pytest.mark.parametrize(
    ("ad", "fits"),
    [
        ({"OpSys": "LINUX", "Arch": "aarch64", "Transport": "ssh"}, True),
        ({"OpSys": "LINUX", "Arch": "X86_64", "Transport": "gateway"}, False),
        ({"OpSys": "FREEBSD", "Arch": "amd64"}, False),
    ],
)
def test_a_job_goes_only_where_its_software_can(ad, fits):
    job = Job(JobId(1, 0), Cluster(1, {"SoftwareFile": "/r.txt"}), State.IDLE, {})
    assert matching.agree(job, ClassAd(ad)) == fits


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("software = r.txt", None),
        ("software = gromacs\narguments = $(software)", None),
        ("software = poetry.lock", "give requirements.txt"),
        ("software = absent.txt", "cannot read the file"),
        ("software = $$(Site).txt", "locked at the submit"),
        ("software = r.txt\ncontainer_image = docker://python", "install that in the image"),
        ("software = r.txt\ndocker_image = python", "install that in the image"),
    ],
)
def test_the_command(tmp_path, line, outcome):
    (tmp_path / "r.txt").write_text("-i https://me:${SECRET}@x/")
    text = f"executable = /bin/true\n{line}\nqueue"
    description = Description.parse(text, source="job.sub", directory=tmp_path, environ={"SECRET": "hunter2"})
    if outcome:
        with pytest.raises(UserError, match=outcome):
            list(dry_run(description))
    else:
        (job,) = dry_run(description)
        assert ("SoftwareFile" in job["ad"]) == ("r.txt" in line) and "hunter2" not in str(job)
