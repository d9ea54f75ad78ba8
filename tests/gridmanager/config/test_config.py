import pytest

from gridmanager.config import MAX_BYTES, Config, write_site
from gridmanager.config.sites import site_table
from gridmanager.errors import UserError

CLEAN = """\
# My clusters
[sites.north]
host = "me@login.example.edu"  # the fast one
batch = "slurm"
max_idle = 50
max_wait = "15m"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n\t").rstrip(),
        CLEAN.replace("sites", "Sites").replace("max_idle", "Max-Idle").replace("slurm", "SLURM"),
        CLEAN.replace('"15m"', "900"),
    ],
)
def test_files_as_people_save_them_are_read_and_edited(path, text):
    path.write_bytes(text.encode())
    north = Config.read(path).sites["north"]
    assert (north.host, north.batch, north.max_idle, north.max_wait) == (
        "me@login.example.edu",
        "slurm",
        50,
        900,
    )
    write_site(path, "south.2", {"host": "south", "setup": 'module load "a b"\n'})
    sites = Config.read(path).sites
    assert (sites["north"], sites["south.2"].setup) == (north, 'module load "a b"\n')
    write_site(path, "south.2", None)
    assert list(Config.read(path).sites) == ["north"]
    assert "# My clusters" in path.read_text() and "# the fast one" in path.read_text()


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (CLEAN + "queue = long", "line 7"),
        (CLEAN + 'queue =\xa0"long"', "no-break space"),
        (CLEAN + "wrokdir = 'x'", "north: unknown setting 'wrokdir'; did you mean 'workdir'"),
        (CLEAN + "Host = 'x'", "given twice"),
        (CLEAN + "max_jobs = true", "max_jobs: must be a whole number"),
        (CLEAN + "requirements = '1 +'", "requirements"),
        (CLEAN.replace("15m", "soon"), "max_wait: must be a time"),
        (CLEAN.replace("me@login.example.edu", "-v"), "host: must be"),
        (CLEAN.replace("north", '"a/b"'), "a site's name"),
        ("sites = 1", "must be a table"),
        ("#" * (MAX_BYTES + 1), "larger than"),
        ("a = " + "[" * 5000, "config.toml"),
    ],
    ids=range(12),
)
def test_a_mistake_is_named(path, text, phrase):
    path.write_text(text)
    with pytest.raises(UserError, match=phrase) as error:
        Config.read(path)
    assert str(path) in str(error.value)


def test_utf_16_is_named(path):
    path.write_text(CLEAN, encoding="utf-16")
    with pytest.raises(UserError, match="save it as UTF-8"):
        Config.read(path)


def test_a_linked_file_stays_linked(path, tmp_path):
    assert Config.read(path).sites == {}
    path.symlink_to(tmp_path / "dotfile")
    write_site(path, "north", {"host": "north"})
    assert path.is_symlink() and list(Config.read(tmp_path / "dotfile").sites) == ["north"]


def test_targets():
    assert site_table("me@host") == {"host": "me@host"}
    assert site_table("batch Slurm me@host") == {"batch": "slurm", "host": "me@host"}
    with pytest.raises(UserError, match="is not a site"):
        site_table("batch slurn host")
