"""`grid q --watch`: a view that is drawn again when there are events, with the time that is left."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gridmanager.client import Client
from gridmanager.reporting import output

FRAME_SECONDS = 0.5
QUIET_SECONDS = (1.5, 10)
"""The waits before a redraw with no event: soon for a DAG's late counts, then for sites' conditions."""
_BAR = 20
_WINDOW_SECONDS = 300
_LEAST_SAMPLES = 10
_MOST_FINISHED = 10


class Forecast:
    """The time left for one batch, from the rate at which its jobs have ended lately."""

    def __init__(self, submitted: float) -> None:
        self._samples = deque([(submitted, 0)])
        """A time, and how many had ended by then. The first is all that is known of the time before."""

    def see(self, now: float, ended: int, to_come: int, running: bool = False) -> float | None:
        samples = self._samples
        if ended < samples[-1][1] or not (ended or running):  # they were retried, or none has started
            samples.clear()
        if not samples or ended > samples[-1][1]:
            samples.append((now, ended))
        while len(samples) > _LEAST_SAMPLES and samples[0][0] < now - _WINDOW_SECONDS:
            samples.popleft()
        (first, before), (last, _) = samples[0], samples[-1]
        if ended == before or not to_come or last <= first:
            return None
        each = (last - first) / (ended - before)
        # It counts down between two endings, and grows again once the next is overdue.
        overdue = now - last > each
        return to_come * (now - first) / (ended - before) if overdue else to_come * each - (now - last)


class Board:
    """The table of batches and their progress. One that finishes while it is watched stays in view."""

    def __init__(self, client: Client, ids: Sequence[str], finished: bool) -> None:
        self._client, self._ids, self._finished = client, ids, finished
        self._forecasts: dict[int, Forecast] = {}
        self._live: set[int] = set()
        self._over: deque[dict[str, Any]] = deque(maxlen=_MOST_FINISHED)

    def lines(self) -> Iterator[str]:
        overview = self._client.batches(self._ids, self._finished)
        live = {batch["cluster"] for batch in overview["batches"]}
        if left := sorted(self._live - live)[-_MOST_FINISHED:]:
            self._over += self._client.batches(list(map(str, left)))["batches"]
        self._live, self._forecasts = live, {id: one for id, one in self._forecasts.items() if id in live}
        batches = {batch["cluster"]: batch for batch in (*self._over, *overview["batches"])}
        heads = ["BATCH", "NAME", "PROGRESS", *map(str.upper, output.GROUPS), "LEFT"]
        rows = [self._row(batch) for _, batch in sorted(batches.items())]
        return output.batch_table(heads, rows, overview)

    def _row(self, batch: Mapping[str, Any]) -> list[object]:
        counts, size = output.grouped(batch["counts"]), max(batch["size"], 1)
        ran, to_come = counts["done"] + counts["failed"], counts["running"] + counts["idle"]
        ended = size - to_come - counts["held"]
        forecast = self._forecasts.setdefault(batch["cluster"], Forecast(batch["submitted"]))
        seconds = forecast.see(time.time(), ran, to_come, bool(counts["running"]))
        left = f"~{output.span(seconds)}" if seconds is not None else "?" if to_come else "-"
        bar = f"[{'#' * (_BAR * ended // size):.<{_BAR}}] {100 * ended // size:3}%"
        return [batch["cluster"], batch["name"][:30], bar, *(n or "-" for n in counts.values()), left]


def watch(client: Client, lines: Callable[[int], Iterable[str]]) -> None:
    """Redraw until Ctrl-C. `lines` is given the height. With no terminal, frames follow each other."""
    from rich.live import Live
    from rich.text import Text

    shown, had_events = "", True
    with Live(auto_refresh=False, vertical_overflow="crop") as live:
        while True:
            began, last = time.monotonic(), client.feed(None)["last"]
            if (frame := "\n".join(lines(live.console.height))) != shown:
                if live.console.is_terminal:
                    live.update(Text(frame, no_wrap=True, overflow="ellipsis"), refresh=True)
                else:
                    print(frame, end="\n\n", flush=True)
            # The manager is never kept busy for more than a fifth of the time.
            time.sleep(max(FRAME_SECONDS, 4 * (time.monotonic() - began)))
            shown, had_events = frame, bool(client.feed(last, QUIET_SECONDS[not had_events])["events"])
