from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from llmgate.headers import Headers
from llmgate.protocol import jsontext
from llmgate.protocol.blocks import Edit, edit_answer
from llmgate.protocol.dialects.base import Dialect
from llmgate.protocol.editor import Editor, Unit
from llmgate.protocol.events import SSE, Event

if TYPE_CHECKING:
    from llmgate.backends.backend import Backend
    from llmgate.record import Attempt

_JSON = Headers({b"content-type": b"application/json"})
Convert = Callable[[Sequence[Event]], Sequence[Event]]
Write = Callable[[Sequence[Event]], bool]
"""Takes a batch of events at once, and returns whether it could take another."""


class PushingStream(Struct, eq=False):
    """A stream of the core's own. Waking a task for each batch costs a chunk 25% more CPU (see docs/benchmarks.md)."""

    async def push(self, write: Write) -> None:
        """Hands further batches to `write` straight from the backend's socket, for as long as that is possible."""


class Reply(Struct, frozen=True, eq=False):
    """An answer: a whole `body`, or a `stream` that can be read once, inside the context that yielded it."""

    status: int = 200
    headers: Headers = _JSON
    body: bytes = b""
    stream: AsyncIterator[Sequence[Event]] | None = None
    """Events in the batches that they arrived in. Audio comes as events with no data."""
    backend: Backend | None = None
    attempt: Attempt | None = None
    """The attempt that gave it. A stream's usage is there once its context has ended."""

    @classmethod
    def of_json(cls, value: Any, status: int = 200) -> Reply:
        return cls(status, _JSON, jsontext.encode(value))

    @classmethod
    def of_events(cls, events: Iterable[Event] | AsyncIterable[Event], content_type: str = SSE) -> Reply:
        return cls(200, Headers.of({"content-type": content_type}), stream=_batches(events))

    def json(self) -> Any:
        """A plain reply's body, decoded afresh."""
        return jsontext.loads(self.body)

    async def events(self) -> AsyncIterator[Event]:
        """A stream's events, one by one."""
        if self.stream is not None:
            async for batch in self.stream:
                for event in batch:
                    yield event

    def with_json(self, value: Any) -> Reply:
        return replace(self, headers=Headers(self.headers.raw | _JSON.raw), body=jsontext.encode(value), stream=None)

    def with_events(self, events: Iterable[Event] | AsyncIterable[Event]) -> Reply:
        headers = self.headers | {"content-type": SSE} if self.stream is None else self.headers
        return replace(self, headers=headers, body=b"", stream=_batches(events))

    def with_stream(self, batches: AsyncIterator[Sequence[Event]], content_type: str = SSE) -> Reply:
        """As `with_events`, but each batch of events is written at once."""
        return replace(self, headers=self.headers | {"content-type": content_type}, body=b"", stream=batches)

    def converted(self, convert: Convert, end: Callable[[], Awaitable[Sequence[Event]]] | None = None) -> Reply:
        """Replaces each batch of a stream by what `convert` returns, and then adds what `end` does."""
        return self if self.stream is None else replace(self, stream=_Converted(self.stream, convert, end))

    def edited(self, dialect: Dialect, edit: Edit, unit: Unit = "line") -> Reply:
        """Passes each block to `edit`, which may change it or raise. A stream's text comes in whole units."""
        if self.stream is not None:
            return replace(self, stream=_edited(self.stream, dialect.editor(edit, unit)))
        try:
            answer = self.json()
        except ValueError:
            return self  # Audio, or an image.
        return self.with_json(answer) if edit_answer(answer, edit) else self

    def with_headers(self, headers: Mapping[str, str]) -> Reply:
        return replace(self, headers=self.headers | headers)

    def __repr__(self) -> str:
        return f"<Reply {self.status} {'stream' if self.stream else f'of {len(self.body)} bytes'}>"


class _Converted(PushingStream):
    """Not a generator, so that it can push."""

    _source: AsyncIterator[Sequence[Event]]
    _convert: Convert
    _end: Callable[[], Awaitable[Sequence[Event]]] | None
    _ended: bool = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Sequence[Event]:
        while not self._ended:
            if (batch := await anext(self._source, None)) is None:
                self._ended = True
                events = await self._end() if self._end else ()
            else:
                events = self._convert(batch)
            if events:
                return events
        raise StopAsyncIteration

    async def push(self, write: Write) -> None:
        convert = self._convert
        if isinstance(self._source, PushingStream):
            await self._source.push(lambda batch: not (events := convert(batch)) or write(events))


async def _batches(events: Iterable[Event] | AsyncIterable[Event]) -> AsyncIterator[Sequence[Event]]:
    if isinstance(events, AsyncIterable):
        async for event in events:
            yield (event,)
    else:
        for event in events:
            yield (event,)


async def _edited(stream: AsyncIterator[Sequence[Event]], editor: Editor) -> AsyncIterator[Sequence[Event]]:
    async for batch in stream:
        for event in batch:  # One by one, so that what passed is sent even if the next is refused.
            if events := list(editor.feed(event)):
                yield events
