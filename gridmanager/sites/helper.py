"""A helper process, as calls that take and return JSON."""

from __future__ import annotations

import json
import sys
from typing import Any, Protocol

from gahp.client import GahpClient


class Helper(Protocol):
    @property
    def pid(self) -> int: ...

    async def call(self, command: str, **arguments: Any) -> Any:
        """Commands reach the helper in the order of the calls. Raises Failure or HelperDied."""

    async def close(self) -> None: ...


class HelperProcess:
    def __init__(self, client: GahpClient) -> None:
        self._client = client

    @classmethod
    async def start(cls) -> HelperProcess:
        # -P keeps the current folder off sys.path, where a user's own `backends/` could be.
        return cls(
            await GahpClient.start([sys.executable, "-P", "-m", "gridmanager", "backends.main", "grid-gahp"])
        )

    @property
    def pid(self) -> int:
        return self._client.pid

    async def call(self, command: str, **arguments: Any) -> Any:
        (result,) = await self._client.call(f"GRID_{command}", json.dumps(arguments, separators=(",", ":")))
        return json.loads(result)

    async def close(self) -> None:
        await self._client.close()
