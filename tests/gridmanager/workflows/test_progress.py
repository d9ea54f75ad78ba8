"""Random DAGs run against a plain statement of the rules, and now and then rebuilt from their records."""

import copy
import random
from collections import Counter

import pytest

from gridmanager.workflows.graph import DagGraph
from gridmanager.workflows.parser import DagParser
from gridmanager.workflows.progress import DagProgress, NodeState, StepOutcome


def read(text):
    return DagParser(DagGraph("d", "/"), {"/d": text}).read()


def random_dag(chance):
    names = [f"n{number}" for number in range(chance.randint(1, 25))]
    lines = ["MAXJOBS few 1", "MAXJOBS some 2"]
    for name in names:
        lines.append(f"JOB {name} s" + chance.choice(["", "", "", "", " NOOP", " DONE"]))
        optional = [
            f"SCRIPT DEFER 9 5 PRE {name} s",
            f"SCRIPT POST {name} s",
            f"RETRY {name} 2 UNLESS-EXIT 3",
        ]
        optional += [f"PRE_SKIP {name} 2", f"CATEGORY {name} {chance.choice(['few', 'some'])}"]
        lines += [line for line in optional if chance.random() < 0.4]
    for _ in range(len(names) - 1):
        cut = chance.randrange(1, len(names))
        sides = (chance.choices(part, k=chance.randint(1, 3)) for part in (names[:cut], names[cut:]))
        lines.append(chance.choice(["", "", "WEAK "]) + "PARENT {} CHILD {}".format(*map(" ".join, sides)))
    dag = read("\n".join(lines))
    dag.settings.max_jobs, dag.settings.max_pre, dag.settings.max_post = (
        chance.randint(0, 3) for _ in range(3)
    )
    return dag


def expected_states(dag, code):
    states = {}

    def run(node):
        for retry in range(node.retries + 1):
            result = code(node, "pre", retry) if node.pre else 0
            if result and result == node.pre_skip:
                return "done"
            if not result:
                result = 0 if node.noop else code(node, "submitted", retry)
                result = code(node, "post", retry) if node.post else result
            if result in (0, node.unless_exit):
                break
        return "failed" if result else "done"

    for node in dag.nodes:
        met = all(
            states[parent] == "done" or (link.weak and states[parent] == "failed")
            for link in node.above
            for parent in link.parents
        )
        states[node] = "done" if node.done else run(node) if met else "futile"
    return states


@pytest.mark.parametrize("seed", range(5))
def test_outcomes_and_limits_hold_across_restarts(seed):
    chance, seen = random.Random(seed), Counter()
    for _ in range(60):
        dag, codes = random_dag(chance), {}

        def code(node, step, retry, codes=codes):
            return codes.setdefault((node, step, retry), chance.choice([0] * 7 + [1, 2, 3]))

        progress, stored, given, ran, now = DagProgress(dag), {}, set(), set(), 1
        while not progress.at_rest:
            for node in progress.take(now, 0, chance.randint(1, 5)):
                assert (node, progress[node].steps) not in given
                given.add((node, progress[node].steps))
                assert all(progress[parent].state in ("done", "failed") for parent in node.parents())
            busy = Counter(progress[node].state for node in progress.active)
            busy.update(node.category for node in progress.active if progress[node].state == "submitted")
            limits = {"submitted": dag.settings.max_jobs, "pre": dag.settings.max_pre, **dag.max_jobs}
            assert all(
                busy[what] <= (most or 99) for what, most in {**limits, "post": dag.settings.max_post}.items()
            )
            if progress.active:
                node = chance.choice(list(progress.active))
                step = (node, progress[node].state.value, progress[node].retries)
                assert step not in ran
                deferred = step[1] == "pre" and chance.random() < 0.2
                ran |= set() if deferred else {step}
                progress.ended(node, StepOutcome(9 if deferred else code(*step)), now)
            elif not progress.has_more(0) and not progress.at_rest:
                now = progress.next_time
                assert now, "it is stuck"
            stored |= {node.index: copy.copy(progress[node]) for node in progress.changed}
            progress.changed.clear()
            if chance.random() < 0.2:
                progress = DagProgress(dag, copy.deepcopy(stored), progress.summary)
        states = {node: progress[node].state for node in dag.nodes}
        assert states == expected_states(dag, code)
        assert +progress.counts == Counter(states.values())
        for node in dag.nodes:
            blamed = [states[parent] for parent in progress.obstacles(node, 10)]
            assert bool(blamed) == (states[node] == "futile") and "done" not in blamed
        seen.update(states.values())
    assert min(seen[state] for state in ("done", "failed", "futile")) > 20


def test_idle_jobs_hold_back_jobs_but_not_scripts():
    dag = read("JOB a s\nJOB b s\nJOB c s\nJOB d s\nSCRIPT PRE d s")
    dag.settings.max_idle = 3
    progress = DagProgress(dag)
    assert [node.name for node in progress.take(0, 3, 9)] == ["d"]
    assert [node.name for node in progress.take(0, 1, 9)] == ["a", "b"]
    assert progress[dag.named["c"]].state is NodeState.READY


def test_a_long_chain_needs_no_recursion():
    text = "".join(f"JOB n{n} s\nPARENT n{n} CHILD n{n + 1}\n" for n in range(5000))
    progress = DagProgress(read(text + "JOB n5000 s"))
    progress.ended(*progress.take(0, 0, 9), StepOutcome(1), 0)
    assert progress.counts[NodeState.FUTILE] == 5000 and progress.at_rest and progress.exit_code == 1
