"""Random work on a queue, beside a dictionary of its jobs that is searched by brute force."""

import random
from collections import Counter

from gridmanager.jobs.events import Assign, Edit, Forget, Hold, Release, Retry
from gridmanager.jobs.job import FINISHED, Cluster, Job, JobId, State
from gridmanager.queue import selection
from gridmanager.queue.selection import Selection

EXTRAS = [{}, {}, {}, {"JobPrio": 3}, {"requestmemory": 2}, {"Colour": "red"}, {"Tint": 1}, {"JobStatus": 5}]
SHARED = [{}, {"Colour": "/Expr(Tint + 1)/"}, {"GridUser": "alice"}, {"GridUser": "bob", "JobPrio": 1}]


def owner(job):
    return job.cluster.attributes.get("GridUser")


async def check(queue, model, chance):
    idle = sorted((j for j in model.values() if j.state is State.IDLE), key=lambda j: -j.number("JobPrio"))
    autoclusters = [queue.store.autoclusters.of(job) for job in idle]
    assert queue.counters.autoclusters == Counter(autoclusters)
    for autocluster in set(autoclusters):
        head, wanted = queue.first_in_line(autocluster), idle[autoclusters.index(autocluster)]
        assert (head.id, head.own) == (wanted.id, wanted.own)
    live = [job for job in model.values() if job.state not in FINISHED]
    assert queue.counters.total == Counter(job.state for job in live)
    assert queue.counters.owners == Counter(filter(None, map(owner, live)))
    assert queue.counters.busy == Counter(owner(job) for job in live if job.attempt)
    if chance.random() < 0.2:
        ids = sorted({id.cluster for id in model})
        states, after = chance.sample(list(State), 6), chance.choice([None, *model])
        clusters = frozenset(chance.sample(ids, chance.choice([0, len(ids) // 2])))
        whose = chance.choice([None, "alice"])
        pages = Selection(clusters, owner=whose).pages(queue, states, after)
        assert [job.id async for page in pages for job in page] == [
            id
            for id, job in model.items()
            if job.state in states and id.cluster in (clusters or ids) and id > (after or (0, 0))
            if whose in (None, owner(job))
        ]
        queue.commit()
        assert queue.store.endings() == Counter(j.state for j in model.values() if j.state in FINISHED)


async def test_counts_lines_and_pages_agree_with_the_jobs(place, monkeypatch):
    monkeypatch.setattr(selection, "PAGE", 7)
    chance, queue, model = random.Random(1), place.queue(), {}
    for step in range(400):
        if step % 25 == 0:
            cluster = Cluster(queue.reserve(), {"Cmd": "x", "RequestMemory": 1} | chance.choice(SHARED))
            owns = [chance.choice(EXTRAS) for _ in range((30, 1, 3)[step % 3])]
            await queue.submit(cluster.id, str(step), cluster.attributes, owns)
            for proc, own in enumerate(owns):
                state = State.HELD if "JobStatus" in own else State.IDLE
                model[cluster.id, proc] = Job(JobId(cluster.id, proc), cluster, state, own)
            model = {job.id: job for job in model.values()}
        elif step in (160, 310):
            before = len(queue.counters.autoclusters)
            queue.ask_about(["Colour" if step == 160 else "ProcId"])
            assert len(queue.counters.autoclusters) > before
        elif step % 70 == 0:
            queue.commit()
            queue = place.queue()
        else:
            heads = sorted(queue.first_in_line(autocluster).id for autocluster in queue.counters.autoclusters)
            job = queue.get(chance.choice(chance.choice([heads or list(model), list(model)])))
            edit = Edit(chance.choice([{"JobPrio": step % 5}, {"Colour": step % 2}, {"Note": step}]))
            events = [Assign("a", f"t{step}"), Hold(""), Release(""), Forget(""), Retry(""), edit]
            model[job.id] = queue.apply(job, chance.choice(events))
        await check(queue, model, chance)
    queue.commit()
