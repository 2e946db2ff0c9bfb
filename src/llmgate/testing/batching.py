"""A model of vLLM's scheduler: continuous batching, chunked prefill in order of arrival, and a paged prefix cache.

Unlike vLLM, it reserves an answer's memory at the start, and so never has to preempt a call.
"""

import asyncio
import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hardware:
    """One data-parallel rank."""

    prefill_rate: float = 10_000
    """Prompt tokens a second."""
    step_seconds: float = 0.012
    """What a step takes with nothing to read."""
    attention_seconds: float = 3e-8
    """What a step takes for each token of context that is being decoded."""
    kv_tokens: int = 1_000_000
    step_tokens: int = 2048
    """The most prompt tokens in one step."""
    sequences: int = 256
    block: int = 16


@dataclass(eq=False)
class Sequence:
    blocks: list[Hashable]
    """A name for each block of the prompt, which stands for all the text up to that block's end."""
    prompt: int
    output: int
    cached: int = 0
    left: int = 0
    first_step: int = 0
    first: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Stats:
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0
    asked_tokens: int = 0
    computed_tokens: int = 0


@dataclass
class _Steps:
    """Steps that are alike. Those that only decode run as one, to save time."""

    began: float
    seconds: float
    count: int
    chunks: list[tuple[Sequence, int]]


class BatchingEngine:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.stats = Stats()
        """As vLLM's are, they are renewed after each step, and leave out calls that came during it."""
        self.backlog = self.asked_tokens = self.computed_tokens = self.most_waiting = 0
        self.waiting: deque[Sequence] = deque()
        self._seen = 0
        self._reading: deque[Sequence] = deque()
        self._decoding: list[tuple[int, int, Sequence]] = []
        self._idle: OrderedDict[Hashable, None] = OrderedDict()
        self._held: Counter[Hashable] = Counter()
        self._size = hardware.kv_tokens // hardware.block
        self._private = self._context = self._step = self._begun = 0
        self._steps: _Steps | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def running(self) -> int:
        return len(self._reading) + len(self._decoding)

    @property
    def calls(self) -> int:
        return len(self.waiting) + self.running

    @property
    def used_tokens(self) -> int:
        return (len(self._held) + self._private) * self.hardware.block

    def cached(self, sequence: Sequence) -> int:
        missing = (i for i, block in enumerate(sequence.blocks) if block not in self._held and block not in self._idle)
        return max(min(next(missing, len(sequence.blocks)) * self.hardware.block, sequence.prompt - 1), 0)

    def made(self, sequence: Sequence) -> int:
        """The tokens of its answer so far."""
        steps = self._steps
        passed = int((_now() - steps.began) / steps.seconds) if steps and steps.count > 1 else 0
        return min(1 + self._step + passed - sequence.first_step, sequence.output) if sequence.first.is_set() else 0

    async def wait_for(self, sequence: Sequence, tokens: int) -> None:
        await sequence.first.wait()
        while not sequence.done.is_set() and (missing := tokens - self.made(sequence)) > 0:
            await asyncio.sleep(missing * self.hardware.step_seconds)

    def submit(self, sequence: Sequence) -> None:
        sequence.left = max(sequence.prompt - self.cached(sequence), 1)
        self.backlog += sequence.left
        self.waiting.append(sequence)
        self._interrupt()
        self.most_waiting = max(self.most_waiting, len(self.waiting))

    def abort(self, sequence: Sequence) -> None:
        if sequence.done.is_set():
            return
        self.backlog -= sequence.left
        if sequence in self.waiting:
            self._seen -= self.waiting.index(sequence) < self._seen
            self.waiting.remove(sequence)
            sequence.done.set()
        elif sequence in self._reading:
            self._reading.remove(sequence)
            self._free(sequence, (sequence.prompt - sequence.left) // self.hardware.block)
        else:
            self._decoding = sorted(entry for entry in self._decoding if entry[2] is not sequence)
            self._context -= sequence.prompt
            self._free(sequence, len(sequence.blocks))
        self._interrupt()

    def _interrupt(self) -> None:
        if (steps := self._steps) is None:
            self._begin()
        elif steps.count > 1 and self._timer is not None:
            self._timer.cancel()
            steps.count = min(max(math.ceil((_now() - steps.began) / steps.seconds), 1), steps.count)
            self._schedule(steps)

    def _admit(self) -> bool:
        sequence, used = self.waiting[0], len(self._held) + self._private
        needs = sum(block not in self._held for block in sequence.blocks) + self._private_blocks(sequence)
        if used and (used + needs > self._size or self.running >= self.hardware.sequences):
            return False
        sequence.cached, expected = self.cached(sequence), sequence.left
        sequence.left = max(sequence.prompt - sequence.cached, 1)
        self.backlog += sequence.left - expected
        self.computed_tokens += sequence.left
        self.asked_tokens += sequence.prompt
        self._private += self._private_blocks(sequence)
        for block in sequence.blocks:
            self._idle.pop(block, None)
            self._held[block] += 1
        while self._idle and len(self._held) + self._private + len(self._idle) > self._size:
            self._idle.popitem(last=False)
        self._reading.append(self.waiting.popleft())
        return True

    def _begin(self) -> None:
        hardware, room = self.hardware, self.hardware.step_tokens
        chunks: list[tuple[Sequence, int]] = []
        while room and (len(chunks) < len(self._reading) or (self.waiting and self._admit())):
            sequence = self._reading[len(chunks)]
            chunks.append((sequence, min(room, sequence.left)))
            room -= chunks[-1][1]
        self._steps, self._seen = None, len(self.waiting)
        if not chunks:
            self._publish()
        if chunks or self._decoding:
            reading = (hardware.step_tokens - room) / hardware.prefill_rate
            seconds = hardware.step_seconds + hardware.attention_seconds * self._context + reading
            self._schedule(_Steps(_now(), seconds, 1 if chunks else self._decoding[0][0] - self._step, chunks))

    def _schedule(self, steps: _Steps) -> None:
        self._steps = steps
        self._timer = asyncio.get_running_loop().call_at(steps.began + steps.seconds * steps.count, self._end, steps)

    def _end(self, steps: _Steps) -> None:
        self._step += steps.count
        for sequence, tokens in steps.chunks:
            if not sequence.done.is_set():
                sequence.left, self.backlog = sequence.left - tokens, self.backlog - tokens
                if not sequence.left:
                    self._start_decoding(sequence)
        while self._decoding and self._decoding[0][0] <= self._step:
            sequence = heapq.heappop(self._decoding)[2]
            self._context -= sequence.prompt
            self._free(sequence, len(sequence.blocks))
        self._publish()
        self._begin()

    def _start_decoding(self, sequence: Sequence) -> None:
        self._reading.remove(sequence)
        self._context, self._begun = self._context + sequence.prompt, self._begun + 1
        heapq.heappush(self._decoding, (self._step + sequence.output - 1, self._begun, sequence))
        sequence.first_step = self._step
        sequence.first.set()

    def _free(self, sequence: Sequence, computed_blocks: int) -> None:
        self._private -= self._private_blocks(sequence)
        for index, block in reversed(list(enumerate(sequence.blocks))):
            self._held[block] -= 1
            if not self._held[block]:
                del self._held[block]
                if index < computed_blocks:
                    self._idle[block] = None
        sequence.done.set()

    def _private_blocks(self, sequence: Sequence) -> int:
        return max(math.ceil((sequence.prompt + sequence.output) / self.hardware.block) - len(sequence.blocks), 0)

    def _publish(self) -> None:
        self.stats = Stats(self.running, self._seen, self.used_tokens, self.asked_tokens, self.computed_tokens)


def _now() -> float:
    return asyncio.get_running_loop().time()
