"""One translated attempt: the request in the backend's dialect, and its answer in the client's."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from llmgate import Backend, BackendError, Call, CallNext, Failure, GatewayError, ModelRoute, Probe, Reply, Retry
from llmgate.builtin.translate.answers.read_chat import ChatReader
from llmgate.builtin.translate.answers.read_messages import MessagesReader
from llmgate.builtin.translate.answers.write_chat import ChatWriter
from llmgate.builtin.translate.answers.write_messages import MessagesWriter
from llmgate.builtin.translate.answers.write_ollama import OllamaWriter
from llmgate.builtin.translate.answers.write_responses import CompactionWriter, ResponsesWriter
from llmgate.builtin.translate.answers.writer import Writer, malformed
from llmgate.builtin.translate.hub import Hub
from llmgate.builtin.translate.memos import CallMemos
from llmgate.builtin.translate.reading import checking
from llmgate.builtin.translate.requests import to_chat, to_messages
from llmgate.builtin.translate.sending import capped, negotiated
from llmgate.builtin.translate.terms import Terms
from llmgate.builtin.translate.ways import MESSAGES
from llmgate.protocol import ANTHROPIC, OLLAMA, OPENAI, RESPONSES, Event, Json, Overflow

_WRITERS = {OPENAI: ChatWriter, ANTHROPIC: MessagesWriter, RESPONSES: ResponsesWriter, OLLAMA: OllamaWriter}
_COUNT_SECONDS = 30
_MALFORMED, _NOT_IN_FORM = (LookupError, TypeError, AttributeError, ValueError), "is not in its API's form"


@dataclass(frozen=True)
class Options:
    max_tokens: int
    cache_marks: bool


@dataclass
class Exchange:
    call: Call
    backend: Backend
    route: ModelRoute
    hub: Hub
    terms: Terms
    options: Options
    memos: CallMemos
    _prompt_tokens: int = 0

    @asynccontextmanager
    async def answer(self, call_next: CallNext) -> AsyncIterator[Reply]:
        call, hub = self.call, self.hub
        with checking(hub):
            await self.memos.restore(call, hub)
        try:
            async with negotiated(self._outgoing, self.terms, call_next, fit_cap=True) as reply:
                writer = (CompactionWriter if hub.compacts else _WRITERS[call.route.dialect])(
                    call, hub, self._prompt_tokens
                )
                yield await self._translated(reply, writer)
        except BackendError as error:
            error.body = None  # The gateway then spells it, in the client's dialect.
            if error.failure is Failure.OVERFLOW:
                error.message = call.route.dialect.overflow_message(error.message, self._counts(error))
            raise

    async def count_tokens(self) -> tuple[int, bool]:
        """The prompt's tokens, and whether that is an estimate."""
        request, theirs = self._request(), self.backend.models.get(self.call.model, self.call.model)
        probe = Probe(self.call.gateway.pool, self.backend, _COUNT_SECONDS)
        counted = await self.backend.server_kind.count_tokens(probe, request | {"model": theirs})
        return counted or self.call.with_request(self.route, request).body.tokens(), not counted

    def _request(self) -> Json:
        call, hub, terms = self.call, self.hub, self.terms
        if more := call.notes.get("chat_fields"):
            needless = () if "tools" in hub.fields else ("tool_choice", "parallel_tool_calls")
            hub = replace(hub, fields=hub.fields | {name: more[name] for name in more if name not in needless})
        try:
            with checking(hub):
                if self.route is not MESSAGES:
                    return to_chat.write(hub, self.backend.server_kind, terms, stream=call.stream)
                cap, marks = call.max_tokens or self.options.max_tokens, self.options.cache_marks
                return to_messages.write(hub, terms, stream=call.stream, cap=cap, cache_marks=marks)
        except GatewayError as error:
            raise refused_here(error) from None

    def _outgoing(self) -> Call:
        call = self.call.with_request(self.route, self._request())
        self._prompt_tokens = call.body.tokens()
        if self.route is MESSAGES:
            call = call.with_backend_headers({"anthropic-version": to_messages.VERSION})
            return call.with_max_tokens(self.call.max_tokens or self.options.max_tokens)
        return capped(call, self.backend, self.call.max_tokens)

    async def _translated(self, reply: Reply, writer: Writer) -> Reply:
        call = self.call
        reader = MessagesReader(writer) if self.route is MESSAGES else ChatReader(writer, self._repeated())

        def convert(batch: Sequence[Event]) -> Sequence[Event]:
            try:
                for event in batch:
                    if data := event.json():
                        reader.read(data)
            except _MALFORMED:
                raise malformed(_NOT_IN_FORM) from None
            return writer.take_events()

        async def end() -> Sequence[Event]:
            try:
                if reply.stream is None:
                    reader.read_whole(reply.json())
                reader.end()
            except _MALFORMED:
                raise malformed(_NOT_IN_FORM) from None
            await self.memos.save(call, writer)
            return writer.take_events()

        if (sent := call.notes.get("continues")) is None:
            writer.begin()
        else:
            writer.resume(*sent)
        translated = (reply.with_events(()) if reply.stream is None else reply).converted(convert, end)
        if call.stream:
            return translated.with_headers({"content-type": writer.content_type})
        async for _ in translated.events():
            pass
        return reply.with_json(writer.whole())

    def _repeated(self) -> str:
        repeats = self.hub.continues and self.backend.server_kind.repeats_continued_text
        return str(self.hub.fields["messages"][-1]["content"]) if repeats else ""

    def _counts(self, error: BackendError) -> Overflow:
        """Agents read these numbers to decide how much to drop, so an estimate is better than none."""
        said = Overflow.of(error.message)
        context = said.context or self.backend.context_for(self.call.model)
        return Overflow(said.prompt_tokens or max(self._prompt_tokens, (context or 0) + 1), context)


def refused_here(error: GatewayError) -> BackendError:
    """Another backend may take what cannot be carried to this one."""
    retry = Retry.OTHER_BACKEND | Retry.OTHER_MODEL if error.retry else Retry.NEVER
    refusal = BackendError(Failure.REJECTED, error.message, code=error.code, retry=retry)
    refusal.param, refusal.summary = error.param, error.summary
    return refusal
