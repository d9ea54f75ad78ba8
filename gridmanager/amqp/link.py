"""The connection to the broker. It lives in a daemon thread, with an event loop of its own.

Closing a connection waits for the broker to read, which a blocked one never does. On the manager's loop,
that would keep the manager from stopping.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from gridmanager.config.amqp import AmqpConfig
from gridmanager.errors import UserError

CONNECT_SECONDS = 30
_T = TypeVar("_T")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    for name in ("aio_pika", "aiormq"):  # they would log each attempt, with a traceback
        logging.getLogger(name).setLevel(logging.CRITICAL)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="amqp", daemon=True).start()
    return loop


async def in_thread(work: Coroutine[Any, Any, _T]) -> _T:
    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))
    except asyncio.CancelledError:  # which is also how the library may tell of a lost connection
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ConnectionError("the connection closed") from None


class Link:
    """Its coroutines are for `in_thread`."""

    def __init__(self, config: AmqpConfig) -> None:
        self._config = config
        self._opened = contextlib.AsyncExitStack()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._opened.aclose(), _loop())

    async def open(self) -> None:
        try:
            import aio_pika
        except ImportError:
            raise UserError("it needs aio-pika: pip install 'gridmanager[amqp]'") from None
        config = self._config
        async with asyncio.timeout(CONNECT_SECONDS):
            try:
                connection = await aio_pika.connect(config.url.whole)
            except aio_pika.exceptions.InvalidFrameError as error:
                if "Connection.OpenOk" not in str(error):  # the library drops the broker's own words
                    raise
                raise UserError("it has no such virtual host, or does not let this user in there") from None
            self._opened.push_async_callback(connection.close)
            channel = await connection.channel(publisher_confirms=True, on_return_raises=True)
            if config.queue:
                self._exchange = await channel.declare_exchange(config.exchange, "topic", durable=True)
                await (await channel.declare_queue(config.queue, durable=True)).bind(self._exchange, "#")
            else:
                self._exchange = await channel.get_exchange(config.exchange)

    async def publish(self, event: Mapping[str, Any]) -> None:
        """Returns once it is confirmed. It waits for as long as the broker's heartbeats come."""
        from aio_pika import DeliveryMode, Message
        from aio_pika.exceptions import ChannelInvalidStateError, DeliveryError

        message = Message(
            json.dumps(event).encode(),
            content_type="application/json",
            delivery_mode=DeliveryMode.PERSISTENT,
            message_id=event["id"],
        )
        key = f"job.{event['kind']}.{event['job']}"
        try:
            await self._exchange.publish(message, key, mandatory=bool(self._config.queue))
        except DeliveryError:
            raise UserError("it refuses a message; a queue there may be full, or gone") from None
        except ChannelInvalidStateError:
            raise ConnectionError("the connection closed") from None
