"""A job answers most questions without building its ad. The answers must be the ad's."""

import random

from gridmanager.jobs.job import Cluster, Job, JobId, State

NAMES = ("Size", "Name", "Other", "ProcId", "JobStatus", "GridState")
PLAIN = (None, True, False, 0, -7, 2.5, "", "text", "f(x)/", [1, "a"], [], {"Inner": 1})
EXPRESSIONS = ("ProcId + 1", "Size * 2", 'strcat(Name, "!")', "Absent", "1 / 0", "{Size, 2}")
VALUES = (*PLAIN, *(f"/Expr({text})/" for text in EXPRESSIONS))


def test_a_value_is_what_the_ad_would_give():
    chance = random.Random(1)

    def spelling(name):
        return chance.choice((name, name.lower(), name.upper()))

    def attributes():
        return {
            spelling(name): chance.choice(VALUES) for name in chance.sample(NAMES[:3], chance.randrange(4))
        }

    for _ in range(2000):
        job = Job(JobId(1, 3), Cluster(1, attributes()), chance.choice(list(State)), attributes())
        for name in map(spelling, NAMES):
            assert repr(job.value(name)) == repr(job.ad.evaluate(name)), (name, job, job.cluster)
