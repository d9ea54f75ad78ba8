"""Events reach a real RabbitMQ."""

import pytest

from tests.researcher import until
from tests.testbeds import Missing
from tests.testbeds.rabbitmq import PASSWORD, RabbitMq


@pytest.fixture(scope="module")
def rabbit():
    try:
        with RabbitMq() as server:
            yield server
    except Missing as missing:
        pytest.skip(str(missing))


def configure(grid, url, more=""):
    grid.home.mkdir(exist_ok=True)
    (grid.home / "new").write_text(f'[amqp]\nurl = "{url}"\n{more}')
    (grid.home / "new").replace(grid.home / "config.toml")


def shown(grid):
    done = grid("q")
    return done.stdout + done.stderr


def feed(grid):
    return grid.client.connection.call("POST", "events/query", {"after": 0})["events"]


def is_caught_up(grid):
    return "grid_unpublished_events 0.0" in grid("metrics").stdout


def test_every_event_arrives_in_order_though_both_sides_are_killed(grid, rabbit):
    configure(grid, rabbit.url)
    grid("wait", grid.submit("true", count=3))
    until(lambda: is_caught_up(grid))

    rabbit.process.suspend()  # what is sent from now on is never confirmed
    gated = grid.submit(f"until [ -e {grid.folder}/go ]; do sleep 0.1; done", count=2)
    grid.await_state(f"{gated}.0", "running")
    assert not is_caught_up(grid)
    rabbit.kill()
    until(lambda: f"cannot publish events to amqp://127.0.0.1:{rabbit.port}/" in shown(grid))
    grid.write("go", "")
    grid("wait", gated)
    held = grid.submit("true", "hold = true", count=20)
    grid.kill_manager()

    grid("daemon", "start")
    rabbit.boot()
    grid("release", held)
    grid.await_state(f"{held}.0", "completed")
    grid.kill_manager()
    grid("wait", held)
    until(lambda: is_caught_up(grid))
    assert "cannot publish" not in shown(grid)

    firsts = {}
    for event, message in rabbit.take():
        assert firsts.setdefault(event["id"], event) == event
        assert (message.message_id, message.delivery_mode) == (event["id"], 2)
        assert message.routing_key == f"job.{event['kind']}.{event['job']}"
    arrived = [(e["job"], e["sequence"], e["kind"]) for e in firsts.values()]
    recorded = [(e["job"], e["id"], e["kind"]) for e in feed(grid)]
    assert sorted(arrived, key=lambda each: each[0]) == sorted(recorded)
    assert [kind for *_, kind in arrived].count("exited") == 25


def test_a_refused_event_is_not_overtaken_by_its_jobs_next(grid, rabbit):
    async def declare(channel):
        exchange = await channel.declare_exchange("own", "topic")
        limits = {"x-max-length": 1, "x-overflow": "reject-publish"}
        await (await channel.declare_queue("narrow", arguments=limits)).bind(exchange, "job.*.1.0")

    rabbit.call(declare)
    configure(grid, rabbit.url, 'exchange = "own"\nqueue = ""')
    grid("wait", grid.submit("true", count=2))
    recorded = [e["kind"] for e in feed(grid) if e["job"] == "1.0"]
    until(lambda: "refuses" in shown(grid))
    arrived = []
    until(
        lambda: arrived.extend(e["kind"] for e, _ in rabbit.take("narrow")) or len(arrived) >= len(recorded)
    )
    assert arrived == recorded


def test_a_wrong_password_is_told_but_not_shown_and_a_frozen_broker_holds_nothing_up(grid, rabbit):
    configure(grid, rabbit.url.replace("w0rd", "w0rd-mistyped"))
    grid("wait", grid.submit("true"))
    told = until(lambda: "ACCESS_REFUSED" in (text := shown(grid)) and text)
    configure(grid, rabbit.url + "absent")
    until(lambda: "/absent: it has no such virtual host" in shown(grid))
    configure(grid, rabbit.url)
    until(lambda: is_caught_up(grid))
    assert [event["kind"] for event, _ in rabbit.take()].count("exited") == 1

    rabbit.process.suspend()
    try:
        for _ in range(2):  # first with a message on its way, and then while it connects
            grid("wait", grid.submit("true"))
            grid("daemon", "stop")
    finally:
        rabbit.process.resume()
    assert PASSWORD[:6] not in told + grid.log()
