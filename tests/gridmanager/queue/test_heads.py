import random

from gridmanager.jobs.events import Edit, Hold, HoldCode, Release, Remove
from gridmanager.jobs.job import JobId, State
from gridmanager.queue.changes import urgency
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue


async def test_the_shapes_stay_in_the_order_of_their_next_jobs():
    queue, chance, ids = Queue(Database(None)), random.Random(1), []
    events = [Hold("why", HoldCode.USER), Release("why"), Release("why"), Remove("why")]
    events += [Edit({name: n}) for name in ("JobPrio", "RequestMemory", "Colour") for n in (1, 2)]
    for step in range(300):
        if step % 20 == 0:
            id, owner = queue.reserve(), chance.choice([{}, {"GridUser": "guest"}])
            queue.add(id, str(id), {"Cmd": "a", **owner}, [{"RequestMemory": n % 3} for n in range(6)])
            ids += [JobId(id, proc) for proc in range(6)]
        if step == 150:
            queue.ask_about(["Colour"])
        queue.apply(queue.get(chance.choice(ids)), chance.choice(events))
        if chance.random() < 0.3:
            heads, expected = queue.heads(), {}
            idle = [job for job in map(queue.get, ids) if job.state is State.IDLE]
            for job in sorted(idle, key=lambda job: (urgency(job), job.id)):
                autocluster = queue.store.autoclusters.of(job)
                firsts = expected.setdefault(job.cluster.remote_user, {})
                firsts.setdefault(autocluster, (urgency(job), job.id, autocluster))
            assert heads == {owner: list(firsts.values()) for owner, firsts in expected.items()}
