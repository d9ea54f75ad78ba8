import re

import pytest

from gridmanager.config import Config
from gridmanager.errors import UserError
from gridmanager.pool.ownerpolicy import read_policy


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('sites.a.wrapper = "bin/wrap"', "must be a whole path"),
        ("sites.a.wrapper = []", "must name a program"),
        ('sites.a.hooks.x.prepare = "/p"', "did you mean 'prepare_job'"),
        ("sites.a.hooks.x.timeout = 5", "names no hook"),
        ('sites.a.hooks = { x.job_exit = "/p", X.job_exit = "/q" }', "given twice"),
        ('sites.a.hooks = { x.fetch_work = "/p", y.fetch_work = "/q" }', "only one keyword"),
        ("sites.a.probes.x.every = 5", "the probe x names no program"),
        ('sites.a = { gateway = "arc https://ce.example.org", probes.x.command = "/p" }', "has no probes"),
        ('submit.defaults.BatchProject = "astro"', "text needs quotes"),
        ("submit.defaults.request_memory = 5", "write its attribute, RequestMemory"),
        ("submit.rules.set.GridUser = 1", "set by the manager"),
        ('submit.rules.when = "true"', "needs `set` or `require`"),
        ('include_command = "echo what"', "include_command echo printed no TOML"),
        ('include_command = "/no/such"', "include_command /no/such could not start"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, text, said):
    (path := tmp_path / "config.toml").write_text(text)
    with pytest.raises(UserError, match=re.escape(said)):
        Config.read(path)


def test_the_file_wins_over_its_program(tmp_path):
    (tmp_path / "more").write_text("[Sites.a]\nmax-idle = 5\nmax_jobs = 6")
    (path := tmp_path / "config.toml").write_text('include_command = "cat more"\nsites.a.max_idle = 7')
    site = Config.read(path).sites["a"]
    assert (site.max_idle, site.max_jobs) == (7, 6)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("X_HOOK_PREPARE_JOB_BEFORE_TRANSFER = /p", "line 1: X_HOOK_PREPARE_JOB_BEFORE_TRANSFER is not"),
        ("STARTER_JOB_HOOK_KEYWORD = X", "is not supported"),
        ("X_HOOK_FETCH_WORK = /p", "STARTD_JOB_HOOK_KEYWORD names"),
        ("STARTD_JOB_HOOK_KEYWORD = X", "there is no X_HOOK_FETCH_WORK"),
        ('HIBERNATE = "RAM"', "give both"),
        ("STARTD_CRON_JOBLIST = a", "the probe a names no program"),
        ("START = true\nUSER_JOB_WRAPER = /p", "line 2: USER_JOB_WRAPER is a path that nothing uses"),
    ],
)
def test_no_line_of_an_owner_is_skipped(tmp_path, text, said):
    (path := tmp_path / "policy").write_text(text)
    with pytest.raises(UserError, match=re.escape(said)):
        read_policy(str(path))
