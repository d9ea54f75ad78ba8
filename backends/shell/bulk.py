"""Merges single calls into bulk calls, with no timer: those that arrive while one runs share the next."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Bulk(Generic[Item, Result]):
    def __init__(
        self, run: Callable[[list[Item]], Awaitable[Sequence[Result]]], fits: Callable[[list[Item]], bool]
    ) -> None:
        self._run = run
        self._fits = fits
        self._waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, item: Item) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while self._waiting:
            items: list[Item] = []
            results = []
            while self._waiting and (not items or self._fits([*items, self._waiting[0][0]])):
                item, result = self._waiting.popleft()
                items.append(item)
                results.append(result)
            try:
                for result, value in zip(results, await self._run(items), strict=True):
                    if not result.done():
                        result.set_result(value)
            except Exception as error:
                for result in results:
                    if not result.done():
                        result.set_exception(error)
