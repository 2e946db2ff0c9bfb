"""Runs one vote's ballots."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from llmgate import BackendError, Block, Call, CallNext, Failure, GatewayError, Group, Reply, fan_out
from llmgate.builtin.vote.compare import is_empty
from llmgate.builtin.vote.tally import Tally
from llmgate.protocol import OPENAI, Dialect

logger = logging.getLogger("llmgate")


@dataclass
class Ballot:
    reply: Reply | None = None
    completion: dict[str, Any] | None = None
    counted: bool = False
    error: GatewayError | None = None

    @property
    def backend(self) -> str | None:
        backend = self.reply.backend if self.reply else getattr(self.error, "backend", None)
        return backend.name if backend else None


class Poll:
    def __init__(self, size: int, compare: Callable[[dict[str, Any]], Hashable | None]) -> None:
        self.ballots = [Ballot() for _ in range(size)]
        self.tally = Tally(size)
        self._compare = compare
        self._cast_one = asyncio.Event()
        self._fallen_back: list[int] = []
        self._fault: Exception | None = None

    async def run(self, call: Call, call_next: CallNext, *, distinct: bool, enough: Callable[[], bool]) -> None:
        """A ballot lets go of its slot as soon as it has its answer, so no mix of votes can deadlock."""
        call = call.with_claim(group=Group(len(self.ballots), strict=distinct))
        async with fan_out() as tasks:
            for number in range(len(self.ballots)):
                tasks.start_soon(self._cast, number, call, call_next)
            while not enough():
                await self._cast_one.wait()
                self._cast_one.clear()
        if self._fault and not self.tally.winners:
            raise self._fault  # It can read no answer, so it is `compare` that is wrong.

    async def _cast(self, number: int, call: Call, call_next: CallNext) -> None:
        ballot = self.ballots[number]
        try:
            async with call_next(call) as reply:
                completion = _completion(reply, call.route.dialect)
        except GatewayError as error:
            ballot.error = error
            self.tally.abstain()
        else:
            ballot.reply, ballot.completion = reply, completion
            if reply.attempt is None or reply.attempt.model == call.model:
                self._count(number)
            else:
                self._fallen_back.append(number)
        self._count_fallbacks()
        self._cast_one.set()

    def _count(self, number: int) -> None:
        ballot, answer = self.ballots[number], None
        try:
            if ballot.completion and not is_empty(ballot.completion):
                answer = self._compare(ballot.completion)
        except Exception as error:
            logger.warning("A ballot from %r abstains: `compare` raised %s.", ballot.backend, type(error).__name__)
            self._fault = error
        if answer is None:
            self.tally.abstain()
        else:
            ballot.counted = True
            self.tally.cast(number, answer)

    def _count_fallbacks(self) -> None:
        """Another model has a say only if no ballot of the one that was asked for has."""
        if self.tally.winners:
            for _ in self._fallen_back:
                self.tally.abstain()
        elif self.tally.pending == len(self._fallen_back):
            for number in self._fallen_back:
                self._count(number)
        else:
            return
        self._fallen_back.clear()


def _completion(reply: Reply, dialect: Dialect) -> dict[str, Any]:
    """One server's nonsense must cost only its own ballot."""
    try:
        completion: dict[str, Any] = reply.json() if dialect is OPENAI else _as_chat(dialect.blocks_of(reply.json()))
        if (choices := completion["choices"]) and all(isinstance(one.get("message", {}), dict) for one in choices):
            return completion
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise BackendError(Failure.SERVER, "A backend's answer is not a completion.", backend=reply.backend)


def _as_chat(blocks: list[Block]) -> dict[str, Any]:
    """So that one way to compare serves every dialect."""
    text, reasoning = ("".join(block.text for block in blocks if block.kind == kind) for kind in ("text", "reasoning"))
    functions = [{"name": block.name, "arguments": block.text} for block in blocks if block.kind == "tool_call"]
    calls = [{"type": "function", "function": function} for function in functions]
    message = {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {"choices": [{"index": 0, "message": message}]}
