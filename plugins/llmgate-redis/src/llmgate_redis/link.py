"""A worker's line to Redis: one batch of operations at a time, each batch one atomic run of the script in `lua/`.

The worker knows what it holds, and Redis keeps a copy. A batch starts with the amounts that have changed, as totals and
not as steps, and a new connection starts with them all. So nothing counts twice, whatever became of an earlier
batch, and every failure has the same cure: connect again.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from redis.asyncio.connection import AbstractConnection

from llmgate import ConfigError, GatewayError, fan_out
from llmgate_redis.options import Options

logger = logging.getLogger("llmgate.redis")
T = TypeVar("T")
Listener = Callable[[bytes], None]

SCRIPT = "".join(
    (files("llmgate_redis") / "lua" / f"{part}.lua").read_text()
    for part in ("workers", "slots", "rates", "memos", "hints", "batch")
)
RECONNECT_SECONDS = 0.25
_MOST_UNHEARD_BEATS = 5


class Operation(NamedTuple):
    words: tuple[Any, ...]
    """A function in the script's `operations`, and its arguments."""
    then: Callable[[Any], None] = lambda reply: None
    """Takes the reply before the next batch is made."""


class Source(Protocol):
    def changes(self, everything: bool) -> Iterable[Operation]:
        """What Redis has not been told yet, or on a new connection all that it should know."""


class Link:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.worker = secrets.token_hex(8)
        self.workers = 1
        """How many there were at the last count."""
        self.round_trips = 0
        self.outages = 0
        self.problem: str | None = None
        """Why Redis is away, while it is."""
        self.sources: list[Source] = []
        self.listeners: dict[str, Listener] = {}
        """By channel."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when a connection is made or an outage begins."""
        self._queue: deque[Operation] = deque()
        self._work = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._session = 0
        self._joined_session = 0
        self._beat_due = False
        self._unheard_beats = 0
        self._clock_offset = 0.0

    @property
    def away(self) -> bool:
        return self.problem is not None

    @property
    def refuses(self) -> bool:
        """Whether calls that Redis cannot count are turned away. Those that outlive the plugin never are."""
        return self.options.on_outage == "refuse" and self._task is not None

    def now(self) -> float:
        """Redis's clock, in milliseconds."""
        return time.monotonic() * 1000 + self._clock_offset

    def hurry(self) -> None:
        """Sends the sources' changes, with all else that comes up in this turn of the event loop."""
        self._work.set()

    def tell(self, *words: Any) -> None:
        if not self.away:
            self._queue.append(Operation(words))
            self._work.set()

    def ask(self, words: tuple[Any, ...], then: Callable[[Any], T]) -> asyncio.Future[T]:
        """`then` takes the reply, or None if Redis is away. It runs even if the asker has been cancelled."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def answered(reply: Any) -> None:
            result = then(reply)
            if not outcome.done():
                outcome.set_result(result)

        if self.away:
            answered(None)
        else:
            self._queue.append(Operation(words, answered))
            self._work.set()
        return outcome

    async def open(self) -> None:
        self._task = asyncio.create_task(self._run())
        if not await self._caught_up():
            raise _unusable(self.options, self.problem)

    async def check(self, options: Options) -> None:
        try:
            async with options.server.connect() as connection:
                await _command(connection, options.timeout, "SCRIPT", "LOAD", SCRIPT)
        except Exception as error:
            raise _unusable(options, options.server.explain(error)) from None

    async def switch(self, options: Options) -> None:
        """Connects again with other options, and takes along all that this worker holds."""
        if options is not self.options:
            self.options = options
            await self._caught_up()

    async def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            try:
                left = self.ask(("leave",), lambda reply: None)
                await asyncio.wait([left, task], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.workers = 1  # Calls that still use these stores have the whole of each limit.
                task.cancel()
                await asyncio.wait([task])

    def _caught_up(self) -> asyncio.Future[bool]:
        return self.ask(("ping",), lambda reply: reply is not None)

    async def _run(self) -> None:
        try:
            while True:
                options = self.options
                try:
                    await self._converse(options)
                except Exception as error:
                    # A connection that had worked gets a fresh try at once, and calls wait for that.
                    if self._joined_session != self._session:
                        self._report_outage(problem := options.server.explain(error))
                        self._go_without(problem)
                        await asyncio.sleep(RECONNECT_SECONDS)
        finally:
            self._go_without("the plugin has stopped")

    async def _converse(self, options: Options) -> None:
        self._session += 1
        async with options.server.connect() as commands, options.server.connect() as news, fan_out() as tasks:
            script = await _command(commands, options.timeout, "SCRIPT", "LOAD", SCRIPT)
            # Subscribing comes before joining, so that nothing falls between the first replies and the news.
            listeners = {(options.channel_prefix + name).encode(): hear for name, hear in self.listeners.items()}
            await _command(news, options.timeout, "SUBSCRIBE", *listeners)
            self._unheard_beats = 0
            tasks.start_soon(self._listen, news, listeners)
            tasks.start_soon(self._keep_time, options)
            while options is self.options:
                await self._exchange(commands, script, options)
                await self._work.wait()

    async def _exchange(self, connection: AbstractConnection, script: bytes, options: Options) -> None:
        self._work.clear()
        joining = self._joined_session != self._session
        batch = [*self._presence(joining, options)]
        for source in self.sources:
            batch += source.changes(joining)
        unasked = len(batch)
        batch += self._queue
        if not batch:
            return
        header = options.key_prefix, options.channel_prefix, self.worker, self._session
        operations = msgspec.json.encode([operation.words for operation in batch])
        replies = await _command(connection, options.timeout, "EVALSHA", script, 0, *header, operations)
        self.round_trips += 1
        for index, (operation, reply) in enumerate(zip(batch, replies, strict=True)):
            operation.then(reply)
            if index >= unasked:
                self._queue.popleft()  # Until now it would have gone again, on the next connection.
        if joining:
            if self.away:
                logger.warning("Redis at %s is back, and has this worker's counts again.", options.server.address)
            self._joined_session, self.problem = self._session, None
            self.on_change()
            self._work.set()  # For what was granted here while the batch was on its way.

    def _presence(self, joining: bool, options: Options) -> Iterable[Operation]:
        # Another worker's beat is what finds a lease expired, so it must end a beat early.
        lease = round((options.lease_seconds - options.beat_seconds) * 1000)
        if joining:
            yield Operation(("join", lease, self.workers), self._counted)
        elif self._beat_due:
            if self._unheard_beats >= _MOST_UNHEARD_BEATS + options.timeout / options.beat_seconds:
                raise ConnectionError("the subscription has gone silent")
            self._unheard_beats += 1
            yield Operation(("beat", lease), self._counted)
        self._beat_due = False

    def _counted(self, reply: list[int]) -> None:
        self.workers, now = reply
        self._clock_offset = now - time.monotonic() * 1000

    async def _keep_time(self, options: Options) -> None:
        while True:
            await asyncio.sleep(options.beat_seconds)
            self._beat_due = True
            self._work.set()

    async def _listen(self, connection: AbstractConnection, listeners: dict[bytes, Listener]) -> None:
        while True:
            kind, channel, message = await connection.read_response()
            self._unheard_beats = 0
            if kind == b"message" and message:  # An empty one is a beat's echo.
                listeners[channel](message)

    def _report_outage(self, problem: str) -> None:
        if self._joined_session and not self.away:
            self.outages += 1
            share = f"This worker takes 1/{self.workers} of each limit"
            meanwhile = "Calls that count against a limit are refused" if self.refuses else share
            logger.error(
                "Redis at %s is away: %s. %s until it is back.", self.options.server.address, problem, meanwhile
            )

    def _go_without(self, problem: str) -> None:
        began, self.problem = not self.away, problem
        while self._queue:
            self._queue.popleft().then(None)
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


async def _command(connection: AbstractConnection, timeout: float, *words: str | bytes | int) -> Any:
    async with asyncio.timeout(timeout):
        await connection.send_command(*words)
        return await connection.read_response()
