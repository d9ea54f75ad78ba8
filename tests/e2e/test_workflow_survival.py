"""Workflows whose manager is killed."""

from collections import Counter

import pytest

from gridmanager.client import Dag
from tests.researcher import until
from tests.testbeds.witness import Witness

LANES = 60
SCRIPT = """#!/bin/sh
echo "$2" >> "$1/starts"
if [ -n "$3" ]; then until [ -e "$1/$3" ]; do sleep 0.3; done; fi
"""


@pytest.mark.parametrize("kills", [3, pytest.param(30, marks=pytest.mark.soak)])
def test_kills_at_any_moment_repeat_no_step(grid, kills):
    """Quick local steps keep the manager busy, so that kills fall between its commits."""
    grid.write("note", '#!/bin/sh\necho "$1" >> trace; exit "${2:-0}"', 0o755)
    grid.write("n.sub", "universe = local\nexecutable = note\narguments = $(name).$(RETRY) $(code:0)\nqueue")
    dag, expected = Dag(), Counter()
    for n in range(10 * kills):
        grid.write(f"s{n}.dag", f'JOB i n.sub\nVARS i name="i{n}"')
        flaky = {"name": f"a{n}", "left": "1 - $(RETRY)", "code": "$INT(left)"}
        last = dag.job(f"a{n}", "n.sub", variables=flaky, retries=1, after=[f"s{n - 3}"] * (n >= 3))
        dag.subdag(f"s{n}", f"s{n}.dag", after=last, pre=["note", f"pre{n}"], post=["note", f"post{n}"])
        expected.update([f"a{n}.0", f"a{n}.1", f"pre{n}", f"i{n}.0", f"post{n}"])
    grid.write("trace", "")
    id = grid.client.dags.submit(dag.write(grid.folder / "main.dag"), directory=grid.folder)["id"]
    for kill in range(kills):
        until(lambda least=10 + 30 * kill: len(grid.read("trace").split()) >= least)
        grid.kill_manager()
        grid.client.status()
    assert grid.client.wait([str(id)])["outcome"] == "succeeded"
    assert Counter(grid.read("trace").split()) == expected


def test_300_nodes_over_two_real_sites_with_two_kills(grid, slurm, plain_host):
    notes = {}
    for name, cluster in (("north", slurm), ("south", plain_host)):
        grid.add_site(name, cluster)
        notes[name] = Witness(grid, cluster).folder
    grid.configure("local", "max_jobs = 4")
    grid.write("note", SCRIPT, 0o755)
    grid.write("work.sh", SCRIPT + 'cat; echo "$2"\n', 0o755)
    work = {"executable": "work.sh", "arguments": "$(notes) $(JOB) $(gate:)", "input": "$(from)"}
    work |= {"output": "$(JOB).out", "+GridSite": '"$(site)"'}
    dag, gates = Dag(), {("north", 10): "first", ("south", 40): "second"}
    for lane in range(LANES):
        grid.write(f"raw/{lane}", f"{lane}\n")
        staged = notes["north"] / f"in.{lane}"
        last = dag.data(f"in{lane}", f"raw/{lane}", f"north:{staged}")
        last = dag.job(f"noop{lane}", "none", noop=True, after=last, pre=["note", grid.folder, "$NODE"])
        for site, source in (("north", staged), ("south", f"north{lane}.out")):
            variables = {
                "notes": notes[site],
                "site": site,
                "from": source,
                "gate": gates.get((site, lane), ""),
            }
            variables["transfer_input"] = site == "south"
            post = ["note", grid.folder, "$NODE", *["second"] * ((site, lane) == ("north", 20))]
            last = dag.job(f"{site}{lane}", work, after=last, variables=variables, post=post)
        dag.data(f"out{lane}", f"south{lane}.out", f"south:{notes['south']}/result.{lane}", after=last)
    dag.write(grid.folder / "big.dag")
    id = grid.json("dag", "submit", "big.dag")["cluster"]

    def starts(folder):
        return Counter((folder / "starts").read_text().split() if (folder / "starts").exists() else ())

    # Each kill comes while a job, and the second time a script too, is known to be running.
    until(lambda: starts(notes["north"])["north10"], 300)
    grid.kill_manager()
    (notes["north"] / "first").touch()
    grid.client.status()
    until(lambda: starts(notes["south"])["south40"] and starts(grid.folder)["north20"], 300)
    grid.kill_manager()
    for folder in (notes["south"], grid.folder):
        (folder / "second").touch()
    grid("wait", id, timeout=600)

    for site, folder in notes.items():
        assert starts(folder) == Counter(f"{site}{lane}" for lane in range(LANES))
    assert starts(grid.folder) == Counter(f"{kind}{n}" for kind in ("noop", *notes) for n in range(LANES))
    for lane in range(LANES):
        assert (notes["south"] / f"result.{lane}").read_text() == f"{lane}\nnorth{lane}\nsouth{lane}\n"
    jobs = Counter((ad["DAGNodeName"], ad.get("DAGScript")) for ad in grid.jobs() if "DAGNodeName" in ad)
    assert len(jobs) == 7 * LANES and set(jobs.values()) == {1}
