"""The record of glide-ins, in a real queue."""

from contextlib import closing, contextmanager

from gridmanager.pool.registry import Glidein, GlideinRegistry, Spec
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue


@contextmanager
def opened(path):
    with closing(Database(path)) as database:
        yield GlideinRegistry(queue := Queue(database))
        queue.commit()


def glidein(number, site="north", cpus=1):
    return Glidein(f"g{number}", site, "batch", Spec(cpus=cpus), created=1.0, number=number)


async def test_glideins_outlast_a_restart_in_the_order_of_their_making(tmp_path):
    with opened(tmp_path / "queue") as registry:
        for number in range(1, 13):
            registry.save(glidein(number, "south" if number > 10 else "north"))
    with opened(tmp_path / "queue") as registry:
        registry.delete(registry.get("g3"))
        registry.get("g11").ended = 2.0
        registry.save(registry.get("g11"))
    with opened(tmp_path / "queue") as registry:
        assert [one.number for one in registry] == [1, 2, *range(4, 13)]
        assert [one.name for one in registry.live("south")] == ["g12"]


async def test_a_sites_specs_follow_its_live_glideins(tmp_path):
    with opened(tmp_path / "queue") as registry:
        assert registry.specs("north") == set()
        for one in (small := glidein(1), large := glidein(2, cpus=8), glidein(3, "south", cpus=2)):
            registry.save(one)
        assert registry.specs("north") == {small.spec, large.spec}
        large.ended = 2.0
        registry.save(large)
        assert registry.specs("north") == {small.spec}
        registry.delete(small)
        assert registry.specs("north") == set()
