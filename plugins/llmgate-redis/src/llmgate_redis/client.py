"""A worker's Redis client. It sends one batch of operations at a time, as one atomic run of the script in `lua/`.

The worker knows what it holds, and Redis keeps a copy. A batch starts with the amounts that have changed, as totals and
not as steps, and a new connection starts with them all. So nothing counts twice, whatever became of an earlier
batch, and every failure is handled by connecting again.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import msgspec
from redis.asyncio.connection import AbstractConnection

from llmgate import ConfigError, GatewayError, fan_out
from llmgate_redis.options import Options

logger = logging.getLogger("llmgate.redis")
T = TypeVar("T")
Listener = Callable[[bytes], None]

SCRIPT = "".join(
    (files("llmgate_redis") / "lua" / f"{part}.lua").read_text()
    for part in ("workers", "slots", "rates", "memos", "feeds", "history", "batch")
)
RECONNECT_SECONDS = 0.25
_MAX_MISSED_ECHOES = 5


class Operation(NamedTuple):
    command: tuple[Any, ...]
    """A function in the script's `operations`, and its arguments."""
    on_reply: Callable[[Any], None] = lambda reply: None
    """Takes the reply before the next batch is made."""


class Client:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.worker = secrets.token_hex(8)
        self.workers = 1
        """How many there were at the last count."""
        self.round_trips = 0
        self.outages = 0
        self.problem: str | None = None
        """Why Redis is down, or None while it is up."""
        self.sources: list[Callable[[bool], Iterable[Operation]]] = []
        """Each gives what Redis has not been told yet, or on a new connection (True) all that it should know."""
        self.listeners: dict[str, Listener] = {}
        """By channel."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when a connection is made or an outage begins."""
        self._queue: deque[Operation] = deque()
        self._pending = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._session = 0
        self._joined_session = 0
        self._renewal_due = False
        self._missed_echoes = 0
        self._clock_offset = 0.0

    @property
    def down(self) -> bool:
        return self.problem is not None

    @property
    def refuses_calls(self) -> bool:
        """Whether calls that Redis cannot count are turned away. Those that outlive the plugin never are."""
        return self.options.on_outage == "refuse" and self._task is not None

    def now(self) -> float:
        """Redis's clock, in milliseconds."""
        return time.monotonic() * 1000 + self._clock_offset

    def flush_soon(self) -> None:
        """Sends the sources' changes, with all else that comes up in this turn of the event loop."""
        self._pending.set()

    def send(self, *command: Any) -> None:
        self.request(command, lambda reply: None)

    def request(self, command: tuple[Any, ...], on_reply: Callable[[Any], T]) -> asyncio.Future[T]:
        """`on_reply` takes the reply, or None if Redis is down. It runs even if the caller has been cancelled."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def resolve(reply: Any) -> None:
            result = on_reply(reply)
            if not outcome.done():
                outcome.set_result(result)

        if self.down:
            resolve(None)
        else:
            self._queue.append(Operation(command, resolve))
            self._pending.set()
        return outcome

    async def open(self) -> None:
        self._task = asyncio.create_task(self._run())
        if not await self._ping():
            raise _unusable(self.options, self.problem)

    async def check(self, options: Options) -> None:
        try:
            async with options.server.connect() as connection:
                await _execute(connection, options.timeout, "SCRIPT", "LOAD", SCRIPT)
        except Exception as error:
            raise _unusable(options, options.server.describe_error(error)) from None

    async def switch(self, options: Options) -> None:
        """Connects again with other options, and takes along all that this worker holds."""
        if options is not self.options:
            self.options = options
            await self._ping()

    async def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            try:
                left = self.request(("leave",), lambda reply: None)
                await asyncio.wait([left, task], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.workers = 1  # Calls that still use these stores have the whole of each limit.
                task.cancel()
                await asyncio.wait([task])

    def _ping(self) -> asyncio.Future[bool]:
        return self.request(("ping",), lambda reply: reply is not None)

    async def _run(self) -> None:
        try:
            while True:
                options = self.options
                try:
                    await self._run_session(options)
                except Exception as error:
                    # A connection that had worked gets a fresh try at once, and calls wait for that.
                    if self._joined_session != self._session:
                        self._report_outage(problem := options.server.describe_error(error))
                        self._mark_down(problem)
                        await asyncio.sleep(RECONNECT_SECONDS)
        finally:
            self._mark_down("the plugin has stopped")

    async def _run_session(self, options: Options) -> None:
        self._session += 1
        async with options.server.connect() as commands, options.server.connect() as pubsub, fan_out() as tasks:
            script = await _execute(commands, options.timeout, "SCRIPT", "LOAD", SCRIPT)
            # Subscribing comes before joining, so that nothing falls between the first replies and the messages.
            listeners = {(options.channel_prefix + name).encode(): each for name, each in self.listeners.items()}
            await _execute(pubsub, options.timeout, "SUBSCRIBE", *listeners)
            self._missed_echoes = 0
            tasks.start_soon(self._listen, pubsub, listeners)
            tasks.start_soon(self._schedule_renewals, options)
            while options is self.options:
                await self._send_batch(commands, script, options)
                await self._pending.wait()

    async def _send_batch(self, connection: AbstractConnection, script: bytes, options: Options) -> None:
        self._pending.clear()
        joining = self._joined_session != self._session
        batch = [*self._lease_operations(joining, options)]
        for source in self.sources:
            batch += source(joining)
        first_queued = len(batch)
        batch += self._queue
        if not batch:
            return
        header = options.key_prefix, options.channel_prefix, self.worker, self._session
        operations = msgspec.json.encode([operation.command for operation in batch])
        replies = await _execute(connection, options.timeout, "EVALSHA", script, 0, *header, operations)
        self.round_trips += 1
        for index, (operation, reply) in enumerate(zip(batch, replies, strict=True)):
            operation.on_reply(reply)
            if index >= first_queued:
                self._queue.popleft()  # Until now it would have gone again, on the next connection.
        if joining:
            if self.down:
                logger.warning("Redis at %s is back, and has this worker's counts again.", options.server.address)
            self._joined_session, self.problem = self._session, None
            self.on_change()
            self._pending.set()  # For what was granted here while the batch was on its way.

    def _lease_operations(self, joining: bool, options: Options) -> Iterable[Operation]:
        # An expired lease is only noticed at another worker's renewal, so it must end one interval early.
        lease = round((options.lease_seconds - options.renew_seconds) * 1000)
        if joining:
            yield Operation(("join", lease, self.workers), self._on_renewal)
        elif self._renewal_due:
            if self._missed_echoes >= _MAX_MISSED_ECHOES + options.timeout / options.renew_seconds:
                raise ConnectionError("the subscription has gone silent")
            self._missed_echoes += 1
            yield Operation(("beat", lease), self._on_renewal)
        self._renewal_due = False

    def _on_renewal(self, reply: list[int]) -> None:
        self.workers, now = reply
        self._clock_offset = now - time.monotonic() * 1000

    async def _schedule_renewals(self, options: Options) -> None:
        while True:
            await asyncio.sleep(options.renew_seconds)
            self._renewal_due = True
            self._pending.set()

    async def _listen(self, connection: AbstractConnection, listeners: dict[bytes, Listener]) -> None:
        while True:
            kind, channel, message = await connection.read_response()
            self._missed_echoes = 0
            if kind == b"message" and message:  # An empty one is the echo of a renewal.
                listeners[channel](message)

    def _report_outage(self, problem: str) -> None:
        if self._joined_session and not self.down:
            self.outages += 1
            share = f"This worker takes 1/{self.workers} of each limit"
            policy = "Calls that count against a limit are refused" if self.refuses_calls else share
            logger.error("Redis at %s is away: %s. %s until it is back.", self.options.server.address, problem, policy)

    def _mark_down(self, problem: str) -> None:
        began, self.problem = not self.down, problem
        while self._queue:
            self._queue.popleft().on_reply(None)
        if began:
            self.on_change()


def unavailable() -> GatewayError:
    message = "The store that the gateway's workers share is away. Try again shortly."
    return GatewayError(503, message, code="store_unavailable", retry_after=1)


def escaped(text: str) -> str:
    """Any text as one line of ASCII. A lone surrogate would fail the whole batch."""
    return text.encode("unicode_escape").decode()


def unescaped(text: bytes) -> str:
    return text.decode("unicode_escape")


def _unusable(options: Options, problem: str | None) -> ConfigError:
    return ConfigError(f"Redis at {options.server.address} cannot be used: {problem}. Start it, or correct `url`.")


async def _execute(connection: AbstractConnection, timeout: float, *command: str | bytes | int) -> Any:
    async with asyncio.timeout(timeout):
        await connection.send_command(*command)
        return await connection.read_response()
