"""The startd: joins the pool, takes its orders, and leaves when it is idle, out of time or told to."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import math
import os
import random
import signal
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from glidein import activity, chirp, links, messages, wire
from glidein.allocation import Allocation
from glidein.backoff import backoff
from glidein.machine import VACATE_SECONDS, Machine
from glidein.outbox import Outbox
from glidein.parked import ParkedJobs
from glidein.policy import Policy
from glidein.processes import ENDING_SIGNALS, Watchdog
from glidein.sender import Sender
from glidein.status import Cause

if TYPE_CHECKING:
    from glidein.extensions import Extensions
    from glidein.terminals import Terminals

log = logging.getLogger(__name__)

PING_SECONDS = 20
SILENCE_SECONDS = 90
"""A link that brings nothing for this long is taken for dead."""
FALL_BACK_SECONDS = 20
"""If no tunnel has ever worked after this long, the site's folder is tried in turn with it.

It is sooner for a glide-in that would otherwise leave as idle before it has tried the folder.
"""


class JoinRefused(Exception):
    pass


class Startd:
    """`join` holds what the manager wrote for this glide-in; `folder` is the queue's own at the site."""

    def __init__(
        self, join: Mapping[str, Any], scratch: str, watchdog: Watchdog, folder: str | None, holder: str
    ) -> None:
        self._join = join
        self._folder = folder
        self._renewed = self._heard = time.time()
        self._name = os.path.basename(scratch).rpartition("-")[2]
        allocation = Allocation.find(join.get("request", {}), scratch, in_batch_job=folder is not None)
        if allocation.ends:  # leave time to save checkpoints and results
            allocation.ends -= min(VACATE_SECONDS + 10, (allocation.ends - time.time()) / 5)
        owner = dict(join.get("policy", {}))
        hooks = json.loads(owner.pop("GridHooks", "{}"))
        self._machine = Machine(allocation, Policy(allocation.describe(), owner), scratch, watchdog)
        kept = f"{folder}/kept" if folder else join.get("kept")
        self._images = kept and f"{os.path.dirname(kept)}/images"
        self._outbox = Outbox(
            self._name,
            f"{folder}/pool/{join['glidein']}/results" if folder else join.get("results"),
            kept,
            at_site=folder is not None,
        )
        self._outbox.has_work = lambda: bool(self._machine.waiting)
        self._parked = ParkedJobs(self._machine, folder, holder) if folder else None
        self._machine.on_lost = self._report_lost
        self._told: dict[str, Any] = {}
        self._pinged = self._round_trip = 0.0
        self._draining = False
        self._wake = asyncio.Event()
        self._extensions: Extensions | None = None
        self._terminals: Terminals | None = None
        self.refusal = ""
        if hooks:
            self._extended().configure(hooks)

    async def run(self) -> None:
        loop, machine = asyncio.get_running_loop(), self._machine
        for number in (*ENDING_SIGNALS, signal.SIGXCPU):
            loop.add_signal_handler(number, self._leave, f"the glide-in got {signal.Signals(number).name}")
        if self._parked:
            self._parked.give_up_earlier_work()
            machine.on_room = self._parked.take
        linking = asyncio.ensure_future(self._stay_linked())
        saving = None
        while not (machine.closed and not machine.running):
            self._tick()
            if saving is None or saving.done():
                saving = asyncio.ensure_future(self._outbox.save())
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), 0.05 if machine.closed else 1)
            self._wake.clear()
            if linking.done():
                linking.result()
        await self._outbox.say_goodbye()
        # The manager ends the link when it has recorded everything.
        patience = time.time() + (3 if self._outbox.safe else 30)
        while (self._outbox.sender or not self._outbox.safe) and not self.refusal and time.time() < patience:
            await asyncio.sleep(0.02)
        linking.cancel()
        patience = time.time() + 10  # EVICT_CLAIM may still be telling another system
        while machine.hook_runner.tasks and time.time() < patience:
            await asyncio.sleep(0.02)

    def _extended(self) -> Extensions:
        if self._extensions is None:
            from glidein.extensions import Extensions  # most startds have none, and compile all they load

            self._extensions = Extensions(self._machine, lambda: self._draining, self._advertise)
        return self._extensions

    def _leave(self, why: str) -> None:
        if not self._machine.closed:
            log.info("leaving: %s", why)
            self._machine.close(why)
            self._advertise()
            self._wake.set()

    def _tick(self) -> None:
        machine, now = self._machine, time.time()
        machine.inspect()
        if self._parked:
            self._parked.inspect()
        for starter in list(self._outbox.attempts.values()):
            if now > max(self._renewed, starter.unconfirmed) + starter.order.get("lease", float("inf")):
                machine.stop(
                    starter.tag, Cause.EVICTED if starter.started else Cause.UNSENT, "its lease ran out"
                )
        unwanted = self._draining or now > machine.busy_at + self._join.get("idle", float("inf"))
        if extensions := self._extensions:
            extensions.tick(delivered=not self._outbox.attempts)
            if extensions.fetcher.hooks and self._join["link"] == "local" and self._outbox.sender:
                unwanted = self._draining  # the manager would only start another
        if not machine.has_time(0):
            self._leave("the glide-in reached its time limit")
        elif unwanted and not machine.running and not machine.waiting and self._outbox.safe:
            self._leave("there is no more work")
        if sender := self._outbox.sender:
            self._advertise()
            leases = (starter.order.get("lease", 1e9) / 4 for starter in self._outbox.attempts.values())
            if now > self._heard + SILENCE_SECONDS:
                sender.close()
            elif now > self._pinged + min([PING_SECONDS, *leases]):
                self._ping()

    def _ping(self) -> None:
        if self._outbox.sender:
            self._pinged = time.time()
            self._outbox.sender.send({"op": "ping", "sent": self._pinged, "round_trip": self._round_trip})

    def _ad(self) -> dict[str, Any]:
        machine = self._machine
        return {
            **machine.policy.ad.to_json(),
            "Draining": machine.closed or self._draining,
            "SuspendedTags": [
                tag for tag, starter in machine.running.items() if starter.activity == "Suspended"
            ],
            "ParkedJobs": len(machine.running.keys() - self._outbox.attempts.keys()),
            **(self._extensions.ad() if self._extensions else {}),
        }

    def _advertise(self) -> None:
        if self._outbox.sender and (ad := self._ad()) != self._told:
            self._told = ad
            self._outbox.sender.send({"op": "ad", "ad": ad})

    async def _stay_linked(self) -> None:
        failures = 0
        patience = min(max(self._join.get("idle", math.inf) / 3, 5), FALL_BACK_SECONDS)
        fall_back = time.time() + patience if self._join["link"] == "tunnel" else math.inf
        link = ""
        while not self.refusal:
            link = "folder" if time.time() >= fall_back and link != "folder" else self._join["link"]
            try:
                reader, writer = await links.connect(self._join, self._folder, link, min(patience, 10))
                if link == "tunnel":
                    fall_back = math.inf
                with contextlib.closing(Sender(writer)) as sender:
                    await self._greet(reader, sender, link)
                    failures = 0
                    await self._obey(reader)
            except JoinRefused as refusal:
                self.refusal = str(refusal)
                self._leave(f"the manager refused it: {refusal}")
            except (OSError, EOFError, ValueError, asyncio.TimeoutError) as error:
                if not failures:
                    log.info("no %s link to the manager: %s", link, error or type(error).__name__)
            self._disconnected()
            failures += 1
            pause = backoff(failures, 0.05, 1 if link == "local" else 8) * random.uniform(0.5, 1)
            await asyncio.sleep(min(pause, fall_back - time.time()) if fall_back > time.time() else pause)

    async def _greet(self, reader: wire.Reader, sender: Sender, link: str) -> None:
        sent, ends, self._told = time.time(), self._machine.allocation.ends, self._ad()
        name, secret = self._join["glidein"], self._join["secret"]
        sender.send(
            messages.Hello(
                op="hello", version=wire.VERSION, glidein=name, secret=secret, worker=self._name, link=link
            )
        )
        (answer, *_), _ = await asyncio.wait_for(wire.read(reader), SILENCE_SECONDS)
        if answer["op"] != "welcome":
            raise JoinRefused(answer.get("why"))
        state = messages.StartdState(
            op="state",
            ad=self._told,
            asks=self._machine.policy.asks,
            left=ends and ends - sent,
            news=self._outbox.state(),
            inputs=self._machine.store.sizes,
        )
        sender.send(state)
        self._outbox.connected(sender)
        self._pinged, self._heard, self._renewed = 0, time.time(), sent
        self._wake.set()

    def _disconnected(self) -> None:
        self._outbox.sender = None
        if self._terminals:
            self._terminals.hang_up()
        self._machine.store.drop_unfinished()
        for starter in list(self._machine.waiting.values()):
            if not self._machine.has_inputs(starter):
                self._machine.stop(starter.tag, Cause.UNSENT, "its inputs did not arrive")

    async def _obey(self, reader: wire.Reader) -> None:
        while True:
            frame, data = await wire.read(reader)
            self._heard = time.time()
            for message in frame:
                getattr(self, f"_on_{message['op']}")(message, data if message is frame[-1] else b"")
            self._machine.start_waiting()

    def _on_run(self, message: messages.Run, _: bytes) -> None:
        self._outbox.expect(starter := self._machine.starter_for(message, self._images))
        if time.time() > self._renewed + message.get("lease", math.inf) / 2:  # an idle startd seldom pings
            starter.unconfirmed = time.time()
            self._ping()
        self._machine.add(starter, self._outbox)
        if self._extensions:
            self._extensions.equip(starter.launch)
        if self._draining:
            self._machine.stop(starter.tag, Cause.UNSENT, "the glide-in is draining")
        elif self._extensions and self._extensions.sleeping:
            self._machine.stop(starter.tag, Cause.UNSENT, "the machine is powering down")
        elif "hooked" in starter.launch and "hooks" not in starter.launch:
            self._machine.stop(
                starter.tag, Cause.HOOK_FAILED, "no hooks are defined there for its HookKeyword"
            )

    def _on_configure(self, message: messages.Configure, _: bytes) -> None:
        if message["settings"] or self._extensions:
            self._extended().configure(message["settings"])
            self._wake.set()

    def _on_entry(self, message: messages.EntryPart, data: bytes) -> None:
        self._machine.store.append(message["set"], data)

    def _on_whole(self, message: messages.InputSent, _: bytes) -> None:
        if "unreadable" in message:
            self._machine.lose(message["set"], Cause.BAD_INPUT, message["unreadable"])
        elif not self._machine.store.seal(message["set"]):
            self._machine.lose(message["set"], Cause.NODE_FAULT, "its disk is full")

    def _on_drop(self, message: messages.InputAbsent, _: bytes) -> None:
        self._machine.drop(message["set"], Cause.UNSENT, "the node lost an input")

    def _report_lost(self, key: str) -> None:
        if self._outbox.sender:
            self._outbox.sender.send({"op": "lacks", "set": key})

    def _on_cancel(self, message: messages.CancelAttempt, _: bytes) -> None:
        starter = self._machine.running.get(message["tag"])
        if not (message["gently"] and starter and starter.step not in ("fetch", "prepare")):
            if starter:
                starter.fate = message["fate"]
            self._machine.stop(message["tag"], Cause.REVOKED)
        elif starter.started:
            self._outbox.started(starter)

    def _on_forget(self, message: messages.ForgetAttempts, _: bytes) -> None:
        self._outbox.forget(message["tags"])
        for tag in message["tags"]:
            self._machine.stop(tag, Cause.REVOKED)

    def _on_renew(self, message: messages.RenewCredential, data: bytes) -> None:
        if starter := self._outbox.attempts.get(message["tag"]):
            starter.order.setdefault("credentials", {})[message["name"]] = data.decode()
            with contextlib.suppress(OSError):
                starter.put_credential(message["name"], data)

    def _on_peek(self, message: messages.Peek, inbox: bytes) -> None:
        starter = self._outbox.attempts.get(message["tag"])
        if inbox and starter and starter.sandbox.run:
            with contextlib.suppress(OSError), open(f"{starter.sandbox.run}/{chirp.INBOX}", "wb") as file:
                file.write(inbox)
        data = starter.sandbox.read(message["stream"], message["offset"]) if starter else b""
        if message["stream"] == activity.STREAM and (meter := self._machine.meters.get(message["tag"])):
            data = meter.line.encode()
        self._send(message | {"op": "output"}, data)

    def _on_terminal(self, message: messages.Terminal, data: bytes) -> None:
        from glidein.terminals import Terminals  # which few startds need

        self._terminals = self._terminals or Terminals(self._machine, self._send)
        self._terminals.obey(message, data)

    def _send(self, message: messages.Message, data: bytes) -> None:
        if self._outbox.sender:
            self._outbox.sender.send(message, data)

    def _on_pong(self, message: messages.Ping, _: bytes) -> None:
        self._renewed, self._round_trip = message["sent"], time.time() - message["sent"]
        for starter in self._machine.waiting.values():
            if starter.unconfirmed <= self._renewed:
                starter.unconfirmed = 0

    def _on_leave(self, message: messages.Leave, _: bytes) -> None:
        self._leave("its invitation was revoked")

    def _on_drain(self, message: messages.Leave, _: bytes) -> None:
        self._draining = True
        for tag in list(self._machine.waiting):
            self._machine.stop(tag, Cause.UNSENT, "the glide-in is draining")
        if self._parked:
            self._parked.closed = True
        self._wake.set()
