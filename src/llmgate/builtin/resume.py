"""Continues a chat stream on another backend when its own dies in the middle."""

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
)
from llmgate.protocol import CHAT, DONE, Event, choices_of, usage_object

_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "echo"),
)


class Resume:
    """Continues an interrupted answer from the text already sent."""

    stage = Stage.RESUME

    @checked
    def __init__(self, resumes: Count = 1) -> None:
        self._resumes = resumes

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        if not call.stream or call.route.operation is not CHAT or not _plain(call):
            return call_next(call)
        return self._resumable(call, call_next)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        answer: _Answer | None = call.notes.get("resume")
        return [b for b in backends if b.server_kind.continuation_fields is not None] if answer else backends

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        answer: _Answer | None = call.notes.get("resume")
        return self._continuing(call, backend, call_next, answer) if answer else call_next(call)

    @asynccontextmanager
    async def _continuing(
        self, call: Call, backend: Backend, call_next: CallNext, answer: "_Answer"
    ) -> AsyncIterator[Reply]:
        await answer.count_tokens(call, backend)
        fields: dict[str, Any] = {name: max(limit - answer.tokens, 1) for name, limit in _limits(call).items()}
        if type(least := call.get("min_tokens")) is int:
            fields["min_tokens"] = min([max(least - answer.tokens, 0), *fields.values()])
        fields |= backend.server_kind.continuation_fields or {}
        async with call_next(call.with_fields(**fields)) as reply:
            yield reply

    @asynccontextmanager
    async def _resumable(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as held:
            reply = await held.enter_async_context(call_next(call))
            yield reply if reply.stream is None else reply.with_events(self._events(call, call_next, held, reply))

    async def _events(
        self, call: Call, call_next: CallNext, held: AsyncExitStack, reply: Reply
    ) -> AsyncIterator[Event]:
        answer = _Answer()
        if reply.attempt is not None and reply.attempt.model != call.model:
            call = call.as_fallback(reply.attempt.model)
        for resumes_left in range(self._resumes, -1, -1):
            try:
                async for event in reply.events():
                    yield answer.passing(event)
                return
            except BackendError as error:
                if not (resumes_left and answer.continuable and Retry.OTHER_BACKEND in error.retry and error.backend):
                    raise
                await held.aclose()
                if answer.at_limit(call):
                    for event in answer.cut_off(call):
                        yield event
                    return
                call = call.with_claim(started=True, avoid=call.claim.avoid | {error.backend.name})
                try:
                    reply = await held.enter_async_context(call_next(answer.continuation(call)))
                except GatewayError:
                    raise error from None
                if reply.stream is None or (reply.attempt is not None and reply.attempt.model != call.model):
                    raise  # Half an answer from another model would pass for this one's.
                call.record.notes["resumed_on"] = reply.backend and reply.backend.name


class _Answer:
    """What the client has been sent so far."""

    def __init__(self) -> None:
        self.head: dict[str, Any] = {}
        self.continuable = True
        self.tokens = 0
        """How many of the answer's tokens the current backend was given as prompt."""
        self._pieces: list[str] = []
        self._given = ""
        self._resumed = False
        self._owed_space = ""

    def passing(self, event: Event) -> Event:
        chunk = event.json()
        if chunk is None:
            return event
        self.head = self.head or {key: chunk[key] for key in ("id", "object", "created", "model") if key in chunk}
        for choice in choices_of(chunk):
            delta = choice.get("delta") or {}
            if self._resumed:
                delta.pop("role", None)
                if self._owed_space and delta.get("content"):
                    delta["content"] = self._without_repeated_space(delta["content"])
            if delta.get("content") and isinstance(delta["content"], str):
                self._pieces.append(delta["content"])
            # Tool calls and reasoning cannot be handed to another server as the start of its answer.
            if choice.get("finish_reason") or any(delta[key] for key in delta.keys() - {"role", "content"}):
                self.continuable = False
        if not self._resumed:
            return event
        if usage := chunk.get("usage"):
            prompt = usage.get("prompt_tokens", 0) - self.tokens
            cached = min((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0, prompt)
            whole = Usage(prompt, usage.get("completion_tokens", 0) + self.tokens, cached)
            chunk["usage"] = usage_object(whole, [usage])
        chunk.pop("timings", None)  # They describe only the second half.
        return event.with_data(chunk | self.head)

    def at_limit(self, call: Call) -> bool:
        return any(limit <= len(self._pieces) for limit in _limits(call).values())

    def cut_off(self, call: Call) -> Iterator[Event]:
        """The end of a stream whose server died after its last token."""
        yield Event.sse(self.head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]})
        if call.wants_usage:
            prompt = next((attempt.usage.prompt_tokens for attempt in call.record.attempts if attempt.first_event), 0)
            yield Event.sse(
                self.head | {"choices": [], "usage": usage_object(Usage(prompt, len(self._pieces), 0, True))}
            )
        yield DONE

    def continuation(self, call: Call) -> Call:
        # Templates trim a message, and a tokeniser wants the space with the next word anyway.
        text = "".join(self._pieces)
        self._given = text.rstrip()
        self._owed_space, self._resumed = text[len(self._given) :], True
        if not self._given:
            return call
        messages = call.get("messages")
        last = messages[-1]
        if last.get("role") == "assistant":  # The client had begun the answer itself.
            content: Any = last.get("content") or ""
            part = {"type": "text", "text": self._given}
            last["content"] = content + self._given if isinstance(content, str) else [*content, part]
        else:
            messages.append({"role": "assistant", "content": self._given})
        return call.with_fields(messages=messages).with_notes(resume=self)

    async def count_tokens(self, call: Call, backend: Backend) -> None:
        """A chunk is usually one token, but only the server's tokeniser can say."""
        self.tokens = len(self._pieces)
        field = backend.server_kind.tokenize_field
        request = {"model": backend.models.get(call.model, call.model), field: self._given, "add_special_tokens": False}
        with suppress(BackendError, ValueError, LookupError, TypeError):
            self.tokens = len((await call.gateway.pool.fetch(backend, "/tokenize", request)).json()["tokens"])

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
