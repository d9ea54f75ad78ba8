"""The settings that docs/reference/sites.md describes, and their limits."""

import re
from pathlib import Path

import pytest

from gridmanager.config import Config, sites, write_site
from gridmanager.config.readers import settings_of
from gridmanager.errors import UserError

MANUAL = (Path(__file__).parents[3] / "docs/reference/sites.md").read_text()


def read(tmp_path, text):
    path = tmp_path / "config.toml"
    path.write_bytes(text.encode())
    return Config.read(path)


def test_the_manual_lists_every_setting_and_its_examples_are_valid(tmp_path):
    assert [
        name for name in settings_of(sites.SiteConfig) | settings_of(sites.Route) if f"`{name}`" not in MANUAL
    ] == []
    north = read(tmp_path, "".join(re.findall(r"```toml\n(.*?)```", MANUAL, re.S))).sites["north"]
    assert north.max_idle == 200
    assert north.routes[0].set["BatchQueue"].evaluate() == "gpu"


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("max_idle = 0", "max_idle: must be a whole number above 0"),
        ("max_wait = 0", "max_wait: must be at least a second"),
        ('requirements = ["a"]', "must be a ClassAd expression"),
        ('attributes = { "my cost" = 1 }', "cannot name an attribute"),
        ("attributes = { cost = 1, Cost = 2 }", "Cost is given twice"),
        ('attributes = { Requirements = "false" }', "Requirements cannot be set here"),
        ("attributes = { Cost = 99999999999999999999 }", "out of range"),
        ("attributes = { Cost = nan }", "out of range"),
        ("attributes = { Since = 2020-01-01 }", "Since: must be text"),
        ("routes = [{ set = { request_memory = 100 } }]", "write its attribute, RequestMemory"),
        ('[sites.local]\nhost = "elsewhere"', "local is this computer"),
    ],
)
def test_a_mistake_is_named(tmp_path, lines, said):
    with pytest.raises(UserError, match=re.escape(said)):
        read(tmp_path, f"[sites.north]\n{lines}\n")


@pytest.mark.parametrize(
    "text",
    [
        "",
        '# mine\n[sites.old]\nhost = "old"  # kept\n[[sites.old.routes]]\nsetup = "true"\n',
        'sites.old.host = "old"\n',
        'sites = { old = { host = "old" } }\n',
        '[Sites]\nold = { host = "old" }',
    ],
)
def test_a_site_is_added_and_removed_in_any_style_of_file(tmp_path, text):
    path, before = tmp_path / "config.toml", read(tmp_path, text).sites.keys()
    write_site(path, "new.site", {"host": "new", "batch": "sge"})
    assert Config.read(path).sites.keys() == {*before, "new.site"}
    write_site(path, "new.site", None)
    assert Config.read(path).sites.keys() == before
    assert re.findall("#.*", path.read_text()) == re.findall("#.*", text)
