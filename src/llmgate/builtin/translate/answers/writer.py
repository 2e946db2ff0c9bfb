"""Puts the pieces of an answer into blocks that start and stop one at a time. A subclass spells them."""

import secrets
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from llmgate import BackendError, Call, Failure, Usage
from llmgate.builtin.translate.hub import Hub
from llmgate.builtin.translate.tools import parsed_arguments
from llmgate.protocol import BYTES_PER_TOKEN, SSE, Event, Json

Reason = Literal["stop", "length", "tool_calls", "content_filter"]
Kind = Literal["text", "reasoning", "tool_call"]
CUT: tuple[Reason, ...] = ("length", "content_filter")


@dataclass(eq=False)
class Block:
    kind: Kind
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    signed: Json | None = None
    """Anthropic's own form of a block of reasoning."""
    extra: object = None
    """What the backend wants back with a tool call."""
    ended: bool = False
    """The backend has said that no more will come."""
    cut: bool = False
    """It is a tool call that the token cap or a filter ended."""
    sent: int = -1
    """How many pieces have been written. -1 until it has started."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        return parsed_arguments(self.text)

    def valid_arguments(self) -> Json:
        """For a dialect that has them as an object."""
        if (arguments := self.arguments()) is None:
            raise malformed("has a tool call whose arguments are not a JSON object")
        return arguments


@dataclass
class Ending:
    reason: Reason
    usage: Usage | None
    cache_writes: int = 0
    stop_text: str | None = None


class Writer:
    """`events` gathers what is to be streamed. After `end`, `whole` is the same answer as one object."""

    content_type: ClassVar[str] = SSE

    def __init__(self, call: Call, hub: Hub, prompt_tokens: int) -> None:
        self.events: list[Event] = []
        self.blocks: list[Block] = []
        self.ending = Ending("stop", None)
        self.usage = Usage(prompt_tokens, estimated=True)
        self._call, self._hub = call, hub
        self._at = 0
        """The first block that has not stopped."""
        self._ids = {c.get("id") for message in hub.fields["messages"] for c in message.get("tool_calls") or ()}

    def begin(self) -> None:
        pass

    def resume(self, sent: list[Event], text: str) -> None:
        """In place of `begin`, for a stream that has had these events, and this text in its one block."""

    def whole(self) -> Json:
        raise NotImplementedError

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def write(self, kind: Kind, piece: str) -> None:
        """Text or reasoning."""
        last = self.blocks[-1] if self._at < len(self.blocks) else None
        self.add(last if last and last.kind == kind and not last.ended else self.new(kind), piece)

    def new(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        self.blocks.append(block := Block(kind, call_id, name))
        return block

    def add(self, block: Block, piece: str) -> None:
        if block.ended and piece.strip():
            raise malformed("went on with a tool call that was already whole")
        if not isinstance(piece, str):
            raise TypeError("expected a string")
        if piece and not block.ended:
            block.pieces.append(piece)
        self._advance()

    def stop(self, block: Block) -> None:
        block.ended = True
        self._advance()

    def end(self, ending: Ending) -> None:
        for block in self.blocks[self._at :]:
            block.cut = ending.reason in CUT and block.kind == "tool_call" and block.arguments() is None
            block.ended = True
        self._advance()
        if ending.reason in ("stop", "tool_calls"):
            ending.reason = "tool_calls" if self.calls else "stop"
        made = -(-sum(len(block.text) for block in self.blocks) // BYTES_PER_TOKEN)
        self.ending, self.usage = ending, ending.usage or Usage(self.usage.prompt_tokens, made, estimated=True)
        self._ended()

    @property
    def calls(self) -> list[Block]:
        """The tool calls that the client may run."""
        return [block for block in self.blocks if block.kind == "tool_call" and not block.cut]

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def _advance(self) -> None:
        while self._at < len(self.blocks):
            block = self.blocks[self._at]
            block.ended |= self._at + 1 < len(self.blocks) and _is_whole(block)
            if block.kind == "tool_call" and block.ended and not block.cut:
                if not block.name:
                    raise malformed("has a tool call with no name")
                block.pieces += [] if block.text.strip() else ["{}"]
            if block.sent < 0 and not block.cut and (block.ended or (block.pieces and _is_named(block))):
                self._start(block)
            if block.sent >= 0:
                for piece in block.pieces[block.sent :]:
                    self._added(block, piece)
                block.sent = len(block.pieces)
            if not block.ended:
                return
            if block.sent >= 0:
                self._stopped(block)
            self._at += 1

    def _start(self, block: Block) -> None:
        if block.kind == "tool_call":
            # Some servers number the calls of every turn from 0, and agents drop a call whose id they have seen.
            block.id = block.id if block.id and block.id not in self._ids else new_id("call")
            self._ids.add(block.id)
        block.sent = 0
        self._started(block)

    def _started(self, block: Block) -> None:
        pass

    def _added(self, block: Block, piece: str) -> None:
        pass

    def _stopped(self, block: Block) -> None:
        pass

    def _ended(self) -> None:
        pass


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def malformed(problem: str) -> BackendError:
    return BackendError(Failure.SERVER, f"The backend's answer {problem}.")


def _is_named(block: Block) -> bool:
    return bool(block.name) or block.kind != "tool_call"


def _is_whole(block: Block) -> bool:
    """A server may interleave the pieces of two calls, so a call ends only once its arguments are whole."""
    if block.kind != "tool_call":
        return True
    closed = bool(block.name and block.pieces) and block.pieces[-1].rstrip()[-1:] in ("}", "")
    return closed and block.arguments() is not None
