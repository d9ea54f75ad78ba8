"""A real RabbitMQ, from Debian's package. It and its epmd listen on loopback ports alone."""

import asyncio
import json

from .machine import System, find_program, kill_all, wait_until, write_file

PASSWORD = "s3cr3t/w0rd"


class RabbitMq(System):
    def start(self):
        self._program = find_program("/usr/lib/rabbitmq/bin/rabbitmq-server", "RabbitMQ")
        self.port, names, peers = self.reserve_ports()[:3]
        self.url = f"amqp://grid:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}/"
        settings = [f"listeners.tcp.1 = 127.0.0.1:{self.port}", "default_user = grid"]
        settings += [f"default_pass = {PASSWORD}", "disk_free_limit.absolute = 1MB"]
        # One scheduler that never spins, and small tables, make its start cheap.
        erlang = "+S 1:1 +SDcpu 1:1 +SDio 1 +sbwt none +sbwtdcpu none +sbwtdio none +P 32768 +Q 1024"
        self._environment = {
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(names),
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(peers),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(
                write_file(self.folder / "rabbitmq.conf", "\n".join([*settings, ""]))
            ),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(write_file(self.folder / "plugins", "[].")),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ERL_ARGS": erlang + " -kernel inet_dist_use_interface {127,0,0,1}",
        }
        self.boot()

    def boot(self):
        log = self.folder / "rabbitmq.log"
        log.unlink(missing_ok=True)
        server = self.spawn("rabbitmq", [self._program], self._environment)

        def is_ready():
            assert server.poll() is None, "RabbitMQ has exited"
            return "Server startup complete" in log.read_text(errors="replace")

        wait_until(is_ready, "RabbitMQ to start", 120)

    @property
    def process(self):
        (server,) = self.processes_named("beam")
        return server

    def kill(self):
        kill_all(self.processes())

    def call(self, work):
        """Returns `await work(channel)`."""
        import aio_pika  # every run of pytest loads this file

        async def connected():
            async with await aio_pika.connect(self.url) as connection:
                return await work(await connection.channel())

        return asyncio.run(connected())

    def take(self, name="gridmanager.events"):
        """Empty a queue. Returns each message's JSON, and the message."""

        async def take(channel):
            queue, taken = await channel.get_queue(name), []
            while message := await queue.get(no_ack=True, fail=False):
                taken.append((json.loads(message.body), message))
            return taken

        return self.call(take)
