import asyncio
import contextlib
import shutil
import socket
import subprocess
import time

import pytest
import redis

from benchmarks.processes import free_port
from llmgate import Gateway
from llmgate.testing import Recorder, Rig, SimulatedServer, loopback_client, serve, until
from tests.support import listening

LONG_TIMEOUT = 20  # Seconds. A loaded machine must not look like an outage.


class RedisServer:
    def __init__(self, program, folder):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.socket = folder / "socket"
        self.client = redis.Redis("127.0.0.1", self.port, decode_responses=True, protocol=2)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", folder]
        self._command += ["--unixsocket", self.socket]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None, "Redis did not start"
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.005)

    def kill(self):
        self.client.connection_pool.disconnect()
        self.process.kill()
        self.process.wait()

    def plugin(self, **options):
        return {"use": "redis", "url": self.url, "timeout": LONG_TIMEOUT, **options}

    def held(self, namespace="llmgate"):
        """Slots and calls at once, of all workers."""
        return sum(map(int, self.client.hvals(f"{namespace}:1:held")))

    def queued_workers(self):
        return "".join(self.client.hvals("llmgate:1:lines")).count('"worker"')


@pytest.fixture
def store(tmp_path_factory):
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        pytest.skip("needs redis-server or valkey-server on PATH: apt-get install redis-server")
    server = RedisServer(program, tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.kill()


class Proxy:
    """Stands between a worker and Redis, to count round trips and to cut or stall the connection."""

    def __init__(self, port):
        self.sent = []
        self.refusing = False
        self.passing = asyncio.Event()
        self.passing.set()
        self.drops_messages = False
        self._port = port
        self._writers = []

    def cut(self):
        self.refusing = True
        for writer in self._writers:
            writer.transport.abort()

    async def connected(self, reader, writer):
        self._writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if not self.refusing:
                replies, commands = await asyncio.open_connection("127.0.0.1", self._port)
                self._writers.append(commands)
                with contextlib.closing(commands):
                    await asyncio.gather(self._send(reader, commands), self._reply(replies, writer))

    async def _send(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                self.sent.append(data)
                writer.write(data)

    async def _reply(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                await self.passing.wait()
                if not (self.drops_messages and b"$7\r\nmessage" in data):
                    writer.write(data)


@pytest.fixture
async def proxy(store):
    proxy = Proxy(store.port)
    async with listening(proxy.connected) as port:
        proxy.url = f"redis://127.0.0.1:{port}"
        yield proxy


class Worker(Rig):
    @property
    def report(self):
        return next(plugin.instance for plugin in self.gateway.plugins if plugin.name == "redis").status()


class Cluster:
    """Gateways in this process that share simulated servers, and one Redis."""

    def __init__(self, store, stack):
        self._store, self._stack = store, stack
        self.servers, self.sockets, self.backends = [], [], []

    async def server(self, slots=None, answer="Fine.", **options):
        """The server has room to spare, so that its peak shows what the gateways let through."""
        server = SimulatedServer(slots=64, answer=answer, **options)

        async def in_order_of_arrival(scope, receive, send):
            # The server takes more turns of its loop to end a call whose socket has closed than to start the next.
            for _ in range(10):
                await asyncio.sleep(0)
            await server(scope, receive, send)

        served = await self._stack.enter_async_context(serve(in_order_of_arrival, lifespan="off"))
        self.backends.append({"name": chr(ord("a") + len(self.servers)), "url": served.url, "slots": slots})
        self.servers.append(server)
        self.sockets.append(served)
        return server

    async def worker(self, *plugins, **options):
        return await self.serve(
            Gateway(self.backends, [self._store.plugin(**options), *plugins, Recorder()], open=True)
        )

    async def workers(self, count, *plugins, **options):
        workers = [await self.worker(*plugins, **options) for _ in range(count)]
        await until(lambda: all(worker.report["workers"] == count for worker in workers))
        return workers

    async def serve(self, gateway):
        front = await self._stack.enter_async_context(serve(gateway))
        client = await self._stack.enter_async_context(loopback_client(front.url))
        records = next((p.instance.records for p in gateway.plugins if isinstance(p.instance, Recorder)), [])
        return Worker(gateway, front.url, client, self.servers, self.sockets, records)


@pytest.fixture
async def cluster(store):
    async with contextlib.AsyncExitStack() as stack:
        yield Cluster(store, stack)


@pytest.fixture
def no_polling(monkeypatch):
    """Turns off the scheduler's retry and the queue's timeout, so that only Redis's message can move a waiter."""
    monkeypatch.setattr("llmgate.builtin.slots.admission.ASK_AGAIN_SECONDS", 3600)
    monkeypatch.setattr("llmgate_redis.wait_queues._IDLE_SECONDS", 3600)
