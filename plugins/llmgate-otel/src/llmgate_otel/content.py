"""A call's prompt and answer, in the message format of the GenAI conventions."""

import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

from llmgate import Block, Call, Reply
from llmgate.protocol import Event, Json
from llmgate_otel.attributes import valid_text

logger = logging.getLogger("llmgate.otel")

_PART_CHARS = 40  # What each part and message counts for its own JSON, so that many empty ones are bounded too.
_LONGEST_NAME = 64
_END_OF_BATCH = Event.comment("end of batch")


class Content:
    """Keeps about `most` characters of the prompt, and as many of the answer."""

    def __init__(self, call_id: str, most: int) -> None:
        self._id, self._most, self._room = call_id, most, most
        self._truncated = False
        self._prompt: list[Json] = []
        self._answer: list[Block] = []

    def begin(self, call: Call) -> None:
        """Keeps the prompt. If a plugin further out makes several requests of one call, the last is kept."""
        self._prompt, self._answer, self._room, self._truncated = [], [], self._most, False
        if call.route.gated:
            with self._never_failing():
                self._read_prompt(call)

    def watched(self, call: Call, reply: Reply) -> Reply:
        """The same reply, whose answer is kept as it passes."""
        if not call.generates:
            return reply
        if reply.stream is not None:
            return reply.with_stream(self._passing(call, reply.stream), reply.headers.get("content-type", ""))
        with self._never_failing():
            for block in call.route.dialect.blocks_of(reply.json()):
                self._keep(block, continues=False)
        return reply

    def attributes(self, error: str | None) -> Json:
        answer = [{"role": "assistant", "parts": list(map(_part, self._answer))}] if self._answer else []
        sides = {"gen_ai.input.messages": self._prompt, "gen_ai.output.messages": answer}
        found = {name: valid_text(json.dumps(side, ensure_ascii=False), None) for name, side in sides.items() if side}
        return found | self.error_attributes(error) | ({"llmgate.content.truncated": True} if self._truncated else {})

    def error_attributes(self, error: str | None) -> Json:
        return {"llmgate.error.text": valid_text(error, self._most)} if error else {}

    def _read_prompt(self, call: Call) -> None:
        """The latest messages are kept, since they are what the answer is about."""
        room = self._most
        for message in reversed(call.messages()):
            if room <= 0:
                self._truncated = True
                break
            parts = []
            for block in message.blocks:
                self._truncated |= len(block.text) > room
                if room > 0:
                    parts.append(_part(Block(block.kind, block.text[:room], block.name)))
                room -= len(block.text) + _PART_CHARS
            room -= _PART_CHARS
            self._prompt.insert(0, {"role": message.role[:_LONGEST_NAME], "parts": parts})

    async def _passing(self, call: Call, stream: AsyncIterator[Sequence[Event]]) -> AsyncIterator[Sequence[Event]]:
        """`edited` rewrites and delays events, so it reads a second stream, and the client gets the first."""
        unread: deque[Sequence[Event]] = deque()
        by_word = call.most_answers == 1  # The words of several choices would be mixed up.

        async def copies() -> AsyncIterator[Sequence[Event]]:
            while unread:
                yield unread.popleft()

        def keep(block: Block) -> None:
            self._keep(block, continues=by_word)

        copy = Reply(stream=copies()).edited(call.route.dialect, keep, "word" if by_word else "whole").events()
        async for batch in stream:
            if self._room >= 0:
                unread.append([*batch, _END_OF_BATCH])
                with self._never_failing():
                    while await anext(copy) is not _END_OF_BATCH:
                        pass
            yield batch

    def _keep(self, block: Block, *, continues: bool) -> None:
        if self._room >= 0:
            text = block.text[: self._room]
            # Not only the last part, since a text's last word may be held until after a tool call.
            begun = next((part for part in self._answer if part.kind == block.kind != "tool_call"), None)
            if continues and begun:
                begun.text += text
            else:
                self._answer.append(Block(block.kind, text, block.name))
                self._room -= _PART_CHARS
        self._room -= len(block.text)
        self._truncated |= self._room < 0

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        """Content that cannot be read must not fail its call."""
        try:
            yield
        except Exception as error:
            self._room, self._truncated = -1, True
            logger.warning("The content of call %s cannot be traced: %s.", self._id, type(error).__name__)


def _part(block: Block) -> Json:
    if block.kind == "tool_call":
        return {"type": "tool_call", "name": block.name[:_LONGEST_NAME], "arguments": block.text}
    if block.kind == "tool_result":
        return {"type": "tool_call_response", "response": block.text}
    return {"type": block.kind, "content": block.text}
