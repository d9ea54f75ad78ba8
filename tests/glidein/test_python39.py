"""The bundle on a real Python 3.9, with nothing else on its path. Real jobs run on it in tests/e2e."""

import json
import subprocess
from pathlib import Path

from glidein.bundle import bundle

CASES = Path(__file__).parents[1] / "classads/classads.json"
PROGRAM = """
import importlib, json, pkgutil, sys
assert sys.version_info[:2] == (3, 9)
sys.path.insert(0, sys.argv[1])
import classads, glidein

for package in (classads, glidein):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)

TYPES = {int: "integer", float: "real", str: "string", bool: "boolean", list: "list"}
TYPES[classads.ClassAd] = "classad"
for case in json.load(sys.stdin):
    my, target = (
        case.get(side) and classads.ClassAd({name: classads.parse(text) for name, text in case[side].items()})
        for side in ("my", "target")
    )
    value = classads.parse(case["expr"]).evaluate(my, target)
    if value is classads.UNDEFINED or value is classads.ERROR:
        print("undefined" if value is classads.UNDEFINED else "error")
    else:
        print(TYPES[type(value)], json.dumps(value, default=dict))
"""


def test_every_module_loads_and_the_shared_cases_hold(python39, tmp_path):
    (tmp_path / "glidein.pyz").write_bytes(bundle())
    cases = json.loads(CASES.read_bytes())
    command = [python39, "-I", "-S", "-c", PROGRAM, tmp_path / "glidein.pyz"]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert not done.stderr
    assert done.stdout.splitlines() == [
        case["type"] + ("" if case["type"] in ("undefined", "error") else f" {json.dumps(case['value'])}")
        for case in cases
    ]
