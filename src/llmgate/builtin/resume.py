"""Continues a stream on another backend when its own dies in the middle."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    Count,
    GatewayError,
    Reply,
    Replying,
    Retry,
    Stage,
    Usage,
    checked,
    hookimpl,
    invalid,
)
from llmgate.protocol import (
    CHAT,
    DONE,
    MESSAGE,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSE,
    Dialect,
    Event,
    choices_of,
    usage_object,
)

_TRANSLATED = (MESSAGE, RESPONSE, OLLAMA_CHAT, OLLAMA_GENERATE)
_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "echo"),
)


class Resume:
    """Continues an interrupted answer from the text already sent. Servers can do that only in chat."""

    stage = Stage.RESUME

    @checked
    def __init__(self, resumes: Count = 1) -> None:
        self._resumes = resumes

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        operation = call.route.operation
        if call.stream and (operation in _TRANSLATED or (operation is CHAT and _plain(call))):
            return self._resumable(call, call_next)
        return call_next(call)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        if (answer := call.notes.get("resume")) is None:
            return backends
        in_chat = [b for b in backends if call.route.operation is CHAT or call.gateway.pool.translates(b, call.route)]
        return [b for b in in_chat if not answer.given or b.server_kind.continuation_fields is not None]

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        answer: _Answer | None = call.notes.get("resume")
        return self._continuing(call, backend, call_next, answer) if answer else call_next(call)

    @asynccontextmanager
    async def _continuing(
        self, call: Call, backend: Backend, call_next: CallNext, answer: "_Answer"
    ) -> AsyncIterator[Reply]:
        """Here the call is in chat, whatever the client speaks."""
        if answer.at_limit(call):
            yield Reply.of_events(answer.cut_off(call))
            return
        if answer.given:
            if call.route.operation is not CHAT or not _plain(call):
                raise invalid("An answer that is constrained cannot be continued.")
            call = await answer.continuation(call, backend)
        async with call_next(call) as reply:
            yield reply if reply.stream is None else reply.with_events(answer.joined(e) async for e in reply.events())

    @asynccontextmanager
    async def _resumable(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as held:
            reply = await held.enter_async_context(call_next(call))
            yield reply if reply.stream is None else reply.with_events(self._events(call, call_next, held, reply))

    async def _events(
        self, call: Call, call_next: CallNext, held: AsyncExitStack, reply: Reply
    ) -> AsyncIterator[Event]:
        answer = _Answer(call.route.dialect)
        if reply.attempt is not None and reply.attempt.model != call.model:
            call = call.as_fallback(reply.attempt.model)
        for resumes_left in range(self._resumes, -1, -1):
            try:
                async for event in reply.events():
                    answer.note_sent(event)
                    yield event
                return
            except BackendError as error:
                if not (resumes_left and answer.continuable and Retry.OTHER_BACKEND in error.retry and error.backend):
                    raise
                await held.aclose()
                if call.route.operation is CHAT and answer.at_limit(call):  # That needs no backend.
                    for event in answer.cut_off(call):
                        yield event
                    return
                call = call.with_claim(started=True, avoid=call.claim.avoid | {error.backend.name})
                try:
                    reply = await held.enter_async_context(call_next(answer.resumed(call)))
                except GatewayError:
                    raise error from None
                if reply.stream is None or (reply.attempt is not None and reply.attempt.model != call.model):
                    raise  # Half an answer from another model would pass for this one's.
                call.record.notes["resumed_on"] = reply.backend and reply.backend.name


class _Answer:
    """What the client has been sent so far."""

    def __init__(self, dialect: Dialect) -> None:
        self.continuable = True
        self.given = ""
        """The text that the current backend goes on from."""
        self._dialect = dialect
        self._head: dict[str, Any] = {}
        self._tokens = 0
        self._pieces: list[str] = []
        self._opening: list[Event] = []
        self._last = Event(b"")
        self._owed_space = ""

    def note_sent(self, event: Event) -> None:
        if not self.continuable or (data := event.json()) is None:
            return
        self._head = self._head or {key: data[key] for key in ("id", "object", "created", "model") if key in data}
        # Tool calls and reasoning cannot be handed to another server as the start of its answer.
        self.continuable, self._last = (text := self._dialect.text_in(data)) is not None, event
        if text:
            self._pieces.append(text)
        elif not self._pieces:
            self._opening.append(event)

    def resumed(self, call: Call) -> Call:
        # Templates trim a message, and a tokeniser wants the space with the next word anyway.
        text = "".join(self._pieces)
        self.given = text.rstrip()
        self._owed_space = text[len(self.given) :]
        return call.with_notes(resume=self, continues=([*self._opening, self._last], text))

    def at_limit(self, call: Call) -> bool:
        return any(limit <= len(self._pieces) for limit in _limits(call).values())

    def cut_off(self, call: Call) -> Iterator[Event]:
        """The end of a stream whose server died after its last token."""
        yield Event.sse(self._head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]})
        if call.wants_usage:
            prompt = next((attempt.usage.prompt_tokens for attempt in call.record.attempts if attempt.first_event), 0)
            usage = usage_object(Usage(prompt, len(self._pieces), 0, True))
            yield Event.sse(self._head | {"choices": [], "usage": usage})
        yield DONE

    async def continuation(self, call: Call, backend: Backend) -> Call:
        self._tokens = tokens = await self._count_tokens(call, backend)
        fields: dict[str, Any] = {name: max(limit - tokens, 1) for name, limit in _limits(call).items()}
        if type(least := call.get("min_tokens")) is int:
            fields["min_tokens"] = min([max(least - tokens, 0), *fields.values()])
        messages = call.get("messages")
        if (last := messages[-1]).get("role") == "assistant":  # The client had begun the answer itself.
            content: Any = last.get("content") or ""
            part = {"type": "text", "text": self.given}
            last["content"] = content + self.given if isinstance(content, str) else [*content, part]
        else:
            messages.append({"role": "assistant", "content": self.given})
        return call.with_fields(messages=messages, **fields, **backend.server_kind.continuation_fields or {})

    def joined(self, event: Event) -> Event:
        """A chunk of the continuation, as if the first server had sent it."""
        if (chunk := event.json()) is None:
            return event
        for choice in choices_of(chunk):
            (delta := choice.get("delta") or {}).pop("role", None)
            if self._owed_space and delta.get("content"):
                delta["content"] = self._without_repeated_space(delta["content"])
        if usage := chunk.get("usage"):
            prompt = usage.get("prompt_tokens", 0) - self._tokens
            cached = min((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0, prompt)
            whole = Usage(prompt, usage.get("completion_tokens", 0) + self._tokens, cached)
            chunk["usage"] = usage_object(whole, [usage])
        chunk.pop("timings", None)  # They describe only the second half.
        return event.with_data(chunk | self._head)

    async def _count_tokens(self, call: Call, backend: Backend) -> int:
        """A chunk is usually one token, but only the server's tokeniser can say."""
        field = backend.server_kind.tokenize_field
        request = {"model": backend.models.get(call.model, call.model), field: self.given, "add_special_tokens": False}
        with suppress(BackendError, ValueError, LookupError, TypeError):
            return len((await call.gateway.pool.fetch(backend, "/tokenize", request)).json()["tokens"])
        return len(self._pieces)

    def _without_repeated_space(self, content: str) -> str:
        while self._owed_space and content[:1] == self._owed_space[0]:
            content, self._owed_space = content[1:], self._owed_space[1:]
        if content:
            self._owed_space = ""
        return content


def _limits(call: Call) -> dict[str, int]:
    return {name: limit for name in call.max_tokens_fields if type(limit := call.get(name)) is int and limit > 0}


def _plain(call: Call) -> bool:
    """One choice of free text. A grammar would start again from its root."""
    response_format, messages = call.get("response_format"), call.body.view("messages")
    if response_format not in (None, {"type": "text"}) or call.get("tool_choice") not in (None, "auto", "none"):
        return False
    return messages is not None and call.choices == 1 and not any(call.get(name) for name in _CONSTRAINTS)
