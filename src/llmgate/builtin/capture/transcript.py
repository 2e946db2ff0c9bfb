"""What one call's client sent and got."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from llmgate import Block, Call, Reply, Replying
from llmgate.protocol import Event, encode

# A request may carry the key of another service, such as an MCP server's.
_SECRET = re.compile(rb'("(?:authorization(?:_token)?|(?:x-)?api[-_]?key)"\s*:\s*")(?:[^"\\]++|\\.)*+', re.IGNORECASE)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
_EVENT_BYTES_FOR_A_TEXT_BYTE = 100


class Excerpt:
    """The start and the end of some bytes."""

    def __init__(self, most: int) -> None:
        self._half, self._start, self._end = most // 2, bytearray(), bytearray()
        self.size = 0

    @property
    def cut(self) -> bool:
        return self.size > 2 * self._half

    def add(self, more: bytes) -> None:
        room = self._half - len(self._start)
        self.size += len(more)
        self._start += more[:room]
        self._end += more[max(room, len(more) - self._half) :]
        del self._end[: -self._half]

    def __str__(self) -> str:
        gap = b"\n[%d bytes left out]\n" % (self.size - 2 * self._half) if self.cut else b""
        return (self._start + gap + self._end).decode(errors="replace")


class Transcript:
    def __init__(self, call: Call, part_bytes: int) -> None:
        self._call, self._room = call, part_bytes
        self._most_read = part_bytes * _EVENT_BYTES_FOR_A_TEXT_BYTE
        self._request, self._reply = Excerpt(part_bytes), Excerpt(part_bytes)
        self._blocks: list[tuple[str, str, list[str]]] = []

    @asynccontextmanager
    async def of_reply(self, replying: Replying) -> AsyncIterator[Reply]:
        async with replying as reply:
            media = reply.headers.get("content-type", "application/json")
            if not re.search(r"json|^text/", media):
                self._reply.add(f"[{media}, which is not kept]".encode())
                yield reply
            elif reply.stream is not None:
                yield reply.with_stream(self._passing(reply.stream), media)
            else:
                self._reply.add(_masked(reply.body))
                with suppress(*_UNREADABLE):
                    for block in self._call.route.dialect.blocks_of(reply.json()):
                        self._add(block, continues=False)
                yield reply

    def encoded(self) -> bytes:
        raw = self._call.body.raw
        self._request.add(_masked(raw) if raw.lstrip()[:1] == b"{" else b"[%d bytes that are not JSON]" % len(raw))
        answer = [{"kind": kind, "name": name, "text": "".join(pieces)} for kind, name, pieces in self._blocks]
        parts = {"request": str(self._request), "answer": answer, "reply": str(self._reply)}
        return encode({"id": self._call.id, **parts, "cut": self._request.cut or self._reply.cut or self._room < 0})

    async def _passing(self, stream: AsyncIterator[Sequence[Event]]) -> AsyncIterator[Sequence[Event]]:
        # The words of several choices would be mixed, but an answer that breaks off is never whole.
        several = self._call.choices * self._call.prompts > 1
        editor = self._call.route.dialect.editor(
            lambda block: self._add(block, continues=not several), "whole" if several else "word"
        )
        async for batch in stream:
            for event in batch:
                self._reply.add(_masked(event.raw))
                if self._room > 0 and self._reply.size < self._most_read:
                    with suppress(*_UNREADABLE):
                        list(editor.feed(event))
            yield batch

    def _add(self, block: Block, *, continues: bool) -> None:
        text = block.text[: max(self._room, 0)]
        self._room -= len(block.text.encode())
        alike = (pieces for kind, _, pieces in self._blocks if kind == block.kind != "tool_call")
        if continues and (pieces := next(alike, None)):
            pieces.append(text)
        elif text:
            self._blocks.append((block.kind, block.name[:200], [text]))


def _masked(raw: bytes) -> bytes:
    return _SECRET.sub(rb"\1[not kept]", raw)
